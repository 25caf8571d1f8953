"""Records what each module of a side is given and returns, in a file that another worker can read."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from graphparity.base.workload import Workload
from graphparity.mode import Mode, Stage
from graphparity.runner import RunSpec
from graphparity.workers.serve import heartbeat, progress_through
from graphparity.workloads.sample import ModelCall, Sample
from graphparity_modes.inprocess.cache import EXACT_SPAN, SlotCache
from graphparity_modes.inprocess.paging import make_cache, unscheduled
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.inprocess.step import forward_parameters, make_step, step_inputs
from graphparity_modes.machine import private
from graphparity_modes.models.layers import unwrapped
from graphparity_modes.watch.boundary import (
    Key,
    ModuleInputs,
    Tokens,
    hook_input,
    hook_output,
    input_tensors,
    outputs_of,
)

LOGITS = ""  # stands for the whole model, among the names of modules
_RULED_OUT = -1e4

K = TypeVar("K")

_UNCOMPILED = "the modules were judged with the patch's own torch.compile turned off"


@dataclass(frozen=True)
class Kept:
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Spool:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")
        self._offsets: dict[bytes, int] = {}  # by digest: one module's output is often the next one's input

    def put(self, tensor: Tensor) -> Kept:
        content = (
            tensor.detach()
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
            .data
        )
        if (digest := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[digest] = self._file.seek(0, os.SEEK_END)
            self._file.write(content)
            self._file.flush()
        return Kept(self._offsets[digest], tuple(tensor.shape), tensor.dtype)

    def get(self, kept: Kept) -> Tensor:
        tensor = torch.empty(kept.shape, dtype=kept.dtype)
        self._file.seek(kept.offset)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor


class ModuleHost(ModelRunner):
    def __init__(self, spec: RunSpec, workload: Workload, masked: bool) -> None:
        """With `masked`, every step gets an attention mask, as a traced one does."""
        super().__init__(
            replace(spec, mode=Mode(tuple(part.unproved() for part in spec.mode.at(Stage.MODEL))))
        )
        torch.compiler.set_stance("force_eager")
        self._masked, self._stock_modules = masked, dict(self.model.named_modules())
        self._serving = unscheduled(spec.mode.traits.serving)
        self.prepare_model(Workload(tuple(replace(batch, updated=False) for batch in workload.batches)))

    def modules(self) -> dict[str, Any]:
        """The modules by name. One that a patch has moved, as into a wrapper, keeps its stock name too."""
        named = self._stock_modules | dict(unwrapped(self.model).named_modules())
        return {name: m for name, m in named.items() if name and not isinstance(m, torch.jit.ScriptModule)}

    def logits(self, calls: Sequence[ModelCall]) -> Iterator[Tensor]:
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


def _repeat_history(cache: SlotCache, slot: int, filled: int, wanted: int) -> None:
    """Stand in for the rest of a prompt that was cut short. Each side repeats its own keys and values."""
    for store in (*cache.keys, *cache.values) if wanted > filled else ():
        if store is not None:
            cells = cache.cells_of(slot, range(wanted))
            store[cells[filled:]] = store[cells[torch.arange(filled, wanted) % filled]]


@dataclass(frozen=True)
class Crossing:
    """One call of one module."""

    inputs: dict[Key, Kept] = field(default_factory=dict)
    outputs: dict[int, Kept] = field(default_factory=dict)


@dataclass(frozen=True)
class ModuleRecording:
    file: Path
    masked: bool
    crossings: dict[ModelCall, dict[str, Crossing]]  # of the modules that a call passes exactly once


def record_modules(
    spec: RunSpec, workload: Workload, sample: Sample, folder: Path
) -> tuple[ModuleRecording, tuple[str, ...]]:
    traced, file = bool(spec.mode.at(Stage.STEP)), folder / "modules"
    with mock.patch.object(torch, "compile", wraps=torch.compile) as compiler:
        host = ModuleHost(spec, workload, masked=traced)
    recorder, crossings = _Recorder(host.modules(), Spool(file)), {}
    for number, calls in enumerate(sample):
        progress_through("batch", number, len(sample))
        run = host.logits(calls)
        for call in calls:
            recorder.begin(call)
            # A patch may choose its kernel by whether it is being compiled.
            with private.claiming_to_compile() if traced else nullcontext():
                crossings[call] = recorder.end(next(run))
    return ModuleRecording(file, traced, crossings), (_UNCOMPILED,) * compiler.called


class _Recorder:
    def __init__(self, modules: dict[str, Any], spool: Spool) -> None:
        self._spool = spool
        for name, module in modules.items():
            hook_input(module, partial(self._enter, name))
            hook_output(module, partial(self._leave, name))

    def begin(self, call: ModelCall) -> None:
        self._tokens = Tokens(call)
        self._seen: dict[str, list[Crossing]] = defaultdict(list)

    def end(self, logits: Tensor) -> dict[str, Crossing]:
        once = {name: each[0] for name, each in self._seen.items() if len(each) == 1 and each[0].outputs}
        return once | {LOGITS: Crossing(outputs=self._keep({0: logits}))}

    def _enter(self, name: str, arguments: ModuleInputs) -> None:
        self._seen[name].append(Crossing(self._keep(input_tensors(arguments))))

    def _leave(self, name: str, output: Any) -> None:
        self._seen[name][-1].outputs.update(self._keep(outputs_of(output)))

    def _keep(self, tensors: dict[K, Tensor]) -> dict[K, Kept]:
        read = {key: self._tokens.read(tensor) for key, tensor in tensors.items()}
        return {key: self._spool.put(vectors) for key, vectors in read.items() if vectors is not None}
