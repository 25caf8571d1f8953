"""A draft model proposes greedily, over a cache of its own that rolls back with the target's.

It runs eagerly whatever wraps the target's step: a fault in it could only cost speed, never an answer.
"""

from collections.abc import Sequence
from dataclasses import replace

from graphparity.mode import Mode
from graphparity.workers.serve import progress
from graphparity_modes import readout
from graphparity_modes.executor import Executor, Feed, Layout
from graphparity_modes.loop import Row
from graphparity_modes.models.host import ModelHost, context_of
from graphparity_modes.models.load import load_model
from graphparity_modes.parallel import group
from graphparity_modes.parallel.shard import shard
from graphparity_modes.parts.draft import Draft
from graphparity_modes.site import Site
from graphparity_modes.speculation.fitness import require_fit_draft

_MOST_UNSEEN = 2  # after a round that accepts everything: the last proposal, and the target's own token


class DraftProposer:
    def __init__(self, part: Draft, site: Site) -> None:
        self._part, self._site = part, site
        self._executor: Executor | None = None  # on the ranks that hold the draft
        self._context = 0
        self._cached: dict[int, int] = {}  # by slot: how many positions the draft's cache holds

    def begin(self, host: ModelHost, layout: Layout) -> None:
        case, ranks = host.spec.case, self._part.ranks(host.spec.mode)
        if group.is_joined():
            self._site.counts(self._part)["ranks"] = ranks
            group.first_ranks(ranks)  # every rank must take part in making a group
        if group.rank() >= ranks:
            return
        progress(f"loading the draft {self._part.model}")
        model, _ = load_model(self._part.model, case.dtype, host.device, case.trust_remote_code)
        require_fit_draft(self._part, host.spec, host.model, model)
        if ranks > 1:
            shard(model, ranks, host.device)
        self._context = context_of(model)
        layout = replace(layout, spans=tuple(min(span, self._context) for span in layout.spans))
        self._executor = Executor(model, Mode(), Site(host.device), layout, _MOST_UNSEEN)

    def admit(self, rows: Sequence[Row], span: int) -> None:
        if self._executor is None:
            return
        self._executor.span = min(span, self._context)
        self._cached = {row.slot: len(row.request.prompt) for row in rows}
        if fitting := [row for row in rows if len(row.request.prompt) < self._context]:
            self._executor.prefill([Feed(row.request.prompt, 0, row.slot) for row in fitting])

    def propose(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[int]]:
        return group.from_first_rank(self._draft(self._executor, rows, most) if self._executor else [])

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
            for slot, token in zip(slots, readout.sample(logits[:, -1]), strict=True):
                self._cached[slot] = len(texts[slot])
                texts[slot].append(token)
        return [texts[row.slot][len(row.tokens) :] for row in rows]
