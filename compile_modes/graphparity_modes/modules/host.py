"""One side's model with its model-stage parts alone, run eagerly on a sample's calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.base.mode import Mode
from graphparity.base.part import Part, Stage
from graphparity.base.runner import RunSpec
from graphparity.base.workload import Workload
from graphparity.workers.serve import heartbeat
from graphparity.workloads.sample import Call
from graphparity_modes.inprocess.cache import EXACT_SPAN, SlotCache
from graphparity_modes.inprocess.paging import make_cache, unscheduled
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.inprocess.step import forward_parameters, make_step, step_inputs
from graphparity_modes.models.layers import unwrapped
from graphparity_modes.patch.part import Patch

LOGITS = ""  # stands for the whole model, among the names of modules
_RULED_OUT = -1e4


class ModuleHost(ModelRunner):
    def __init__(self, spec: RunSpec, workload: Workload, masked: bool) -> None:
        """With `masked`, every step gets an attention mask, as a traced one does."""
        super().__init__(replace(spec, mode=Mode(tuple(map(_unproved, spec.mode.at(Stage.MODEL))))))
        torch.compiler.set_stance("force_eager")
        self._masked, self._stock_modules = masked, dict(self.model.named_modules())
        self._serving = unscheduled(spec.mode.traits.serving)
        self.prepare_model(Workload(tuple(replace(batch, updated=False) for batch in workload.batches)))

    def modules(self) -> dict[str, Any]:
        """The modules by name. One that a patch has moved, as into a wrapper, keeps its stock name too."""
        named = self._stock_modules | dict(unwrapped(self.model).named_modules())
        return {name: m for name, m in named.items() if name and not isinstance(m, torch.jit.ScriptModule)}

    def logits(self, calls: Sequence[Call]) -> Iterator[Tensor]:
        """Make one batch's calls in a fresh cache. Yields each one's logits, less their mean."""
        ends = {piece.slot: piece.start + len(piece.tokens) for call in calls for piece in call.pieces}
        cache = make_cache(self.model, list(ends.values()), self.device, self._serving)
        step = make_step(self.model, cache, forward_parameters(self.model))
        for call in calls:
            heartbeat()
            for piece in call.pieces if call.step == 1 else ():
                _repeat_history(cache, piece.slot, len(calls[0].pieces[piece.slot].tokens), piece.start)
            feeds = [Feed(piece.tokens, piece.start, piece.slot) for piece in call.pieces]
            span = max(feed.start + len(feed.tokens) for feed in feeds) if self._masked else EXACT_SPAN
            logits = step(*step_inputs(feeds, self.device), span, call.scored)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(min=_RULED_OUT)
            yield logits - logits.mean(-1, keepdim=True)


def _unproved(part: Part) -> Part:
    """The check itself has proved the patch, and that takes many steps."""
    return replace(part, proof=None, waive_evidence=True) if isinstance(part, Patch) else part


def _repeat_history(cache: SlotCache, slot: int, filled: int, wanted: int) -> None:
    """Stand in for the rest of a prompt that was cut short. Each side repeats its own keys and values."""
    for store in (*cache.keys, *cache.values) if wanted > filled else ():
        if store is not None:
            cells = cache.cells_of(slot, range(wanted))
            store[cells[filled:]] = store[cells[torch.arange(filled, wanted) % filled]]
