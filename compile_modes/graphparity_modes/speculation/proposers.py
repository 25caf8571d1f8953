"""The two ways to propose tokens: prompt lookup, and a draft model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from graphparity.mode import Mode, Part
from graphparity.workers.serve import progress
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.host import ModelHost, context_of
from graphparity_modes.inprocess.loop import Sampler
from graphparity_modes.inprocess.row import Feed, Row
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import group
from graphparity_modes.models.load import load_model
from graphparity_modes.parallel.shard import shard
from graphparity_modes.speculation.loop import Proposer, require_fit_draft

_MOST_UNSEEN = 2  # after a round that accepts everything: the last proposal, and the target's own token


@dataclass(frozen=True)
class NgramProposer(Proposer):
    """Proposes what followed the request's last few tokens where they first occurred."""

    longest: int
    shortest: int = 1

    def propose(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[int]]:
        return [self.look_up(row.tokens, count) for row, count in zip(rows, most, strict=True)]

    def look_up(self, tokens: list[int], count: int) -> list[int]:
        text = np.array(tokens)
        for length in range(min(self.longest, len(text) - 1), self.shortest - 1, -1):
            matches = (sliding_window_view(text[:-1], length) == text[-length:]).all(axis=1)
            if matches.any():
                start = int(matches.argmax()) + length
                return tokens[start : start + count]
        return []


class DraftProposer(Proposer):
    """A draft model with a cache of its own. It runs eagerly: a fault in it could only cost speed."""

    def __init__(self, part: Part, model: str, ranks: int | None, site: Site) -> None:
        """`ranks` is how many ranks the draft is sharded over; None means all of the target's."""
        self._part, self._model, self._ranks, self._site = part, model, ranks, site
        self._executor: Executor | None = None  # on the ranks that hold the draft
        self._context = 0
        self._cached: dict[int, int] = {}  # by slot: how many positions the draft's cache holds
        self._drawn_from: dict[int, list[Tensor]] = {}  # by slot, for its latest proposal

    def begin(self, host: ModelHost, layout: Layout) -> None:
        case, ranks = host.spec.case, self._ranks or host.spec.mode.processes
        self.sampler = Sampler(case.seed + 2**31 + 1)  # the verifier must not share its noise
        if group.is_joined():
            self._site.counts(self._part)["ranks"] = ranks
            group.first_ranks(ranks)  # every rank must take part in making a group
        if group.rank() >= ranks:
            return
        progress(f"loading the draft {self._model}")
        model, _ = load_model(self._model, case.dtype, host.device, case.trust_remote_code)
        require_fit_draft(self._model, ranks, host.spec, host.model, model)
        if ranks > 1:
            shard(model, ranks, host.device)
        self._context = context_of(model)
        layout = replace(layout, spans=tuple(min(span, self._context) for span in layout.spans))
        self._executor = Executor(model, Mode(), Site(host.device), layout, _MOST_UNSEEN)

    def admit(self, rows: Sequence[Row], span: int) -> None:
        if self._executor is None:
            return
        self._executor.span = min(span, self._context)
        self._cached |= {row.slot: len(row.tokens) for row in rows}
        if fitting := [row for row in rows if len(row.tokens) < self._context]:
            self._executor.prefill([Feed(row.tokens, 0, row.slot) for row in fitting])

    def propose(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[int]]:
        self._drawn_from = {row.slot: [] for row in rows}
        proposals = self._draft(self._executor, rows, most) if self._executor else []
        proposals, self._drawn_from = group.from_first_rank((proposals, self._drawn_from))
        return proposals

    def distributions(self, row: Row, proposal: Sequence[int], vocabulary: int) -> Tensor:
        return torch.stack(self._drawn_from[row.slot]) if proposal else torch.empty(0, vocabulary)

    def choose(self, rows: Sequence[Row], logits: Tensor) -> list[int]:
        if not (settings := [row.request.sampling for row in rows if row.request.sampling]):
            return readout.sample(logits)
        probabilities = self.sampler.probabilities(logits, settings)
        for row, own in zip(rows, probabilities, strict=True):
            self._drawn_from[row.slot].append(own)
        return self.sampler.draw(probabilities)

    def _draft(self, executor: Executor, rows: Sequence[Row], most: Sequence[int]) -> list[list[int]]:
        texts = {row.slot: row.tokens for row in rows}
        # A draft with a shorter context than the target's falls silent beyond it.
        ends = {
            row.slot: min(len(texts[row.slot]) + count, self._context + 1)
            for row, count in zip(rows, most, strict=True)
        }
        for slot, text in texts.items():
            self._cached[slot] = min(self._cached[slot], len(text) - 1)  # forget what was rejected
        while slots := [slot for slot, text in texts.items() if len(text) < ends[slot]]:
            logits, _ = executor.decode(
                [Feed(texts[s][self._cached[s] :], self._cached[s], s) for s in slots]
            )
            drafting = [row for row in rows if row.slot in slots]
            for slot, token in zip(slots, self.choose(drafting, logits[:, -1]), strict=True):
                self._cached[slot] = len(texts[slot])
                texts[slot].append(token)
        return [texts[row.slot][len(row.tokens) :] for row in rows]
