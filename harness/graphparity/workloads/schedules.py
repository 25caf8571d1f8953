"""The outline of a batch, and the batches that make a scheduler cut, mix, hit and preempt."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from graphparity.base.serving import Serving

_SHORTEST_EDGE = 16  # with tiny blocks, several stand for one
_WIDE_WINDOW = 512  # beyond this, only the edge at the window is tried
_LARGEST_FILLED_POOL = 2048  # positions


@dataclass(frozen=True)
class RowShape:
    length: int
    steps: int
    shared: int = 0  # every row with such an opening begins with the same tokens
    period: int = 0  # the prompt repeats after this many tokens
    stops: bool = False  # it has stop ids, and so may end at any step
    last_id: int | None = None  # the prompt ends with this token
    scored: int = 0  # this many of the prompt's positions are requests, and it decodes nothing
    arrives: int = 0
    conversation: int = 0


@dataclass(frozen=True)
class BatchShape:
    rows: tuple[RowShape, ...]
    reload_weights: bool = False
    crowded: bool = False


class Schedules:
    def __init__(self, serving: Serving, draft_length: int, windows: Sequence[int], seed: int) -> None:
        self._serving, self._width, self._windows = serving, draft_length + 1, windows
        self._edge = serving.blocks_for(_SHORTEST_EDGE) * serving.block
        self._draw = random.Random(seed).random
        self._steps = 2 + self._width

    def all_triggers(self) -> list[BatchShape]:
        hits = self._hits() if self._serving.prefix_cache else []
        return [
            *self._chunk_edges(),
            self._mixed(),
            *hits,
            *self._preemptions(),
            self._rush(),
            self._coinciding(),
        ]

    def _chunk_edges(self) -> list[BatchShape]:
        edges = [self._edge + offset for offset in (0, -1, 1)]
        for window in self._windows:
            edges += [window + offset for offset in ((0, -1, 1) if window <= _WIDE_WINDOW else (0,))]
        tails = cycle([1, 5, max(2, self._width)])
        return [self._cut_at(edge, next(tails)) for edge in edges]

    def _cut_at(self, edge: int, tail: int) -> BatchShape:
        """A row that goes first takes just enough of the budget for a chunk to end at `edge`."""
        taken = -edge % self._serving.budget
        return BatchShape((*[RowShape(taken, 1)] * bool(taken), RowShape(edge + tail, self._steps)))

    def _mixed(self) -> BatchShape:
        """Prompts of about half the budget keep arriving, while three rows decode."""
        half, arrivals = self._serving.budget // 2 + 1, 8
        decoding = [RowShape(3 + row, (arrivals + 1) * self._width) for row in range(3)]
        arriving = [
            RowShape(half + int(self._draw() * 5), 2, arrives=1 + row // 2) for row in range(arrivals)
        ]
        return BatchShape((*decoding, *arriving))

    def _hits(self) -> list[BatchShape]:
        edge, steps = self._edge, self._steps

        def known(length: int, shared: int | None = None) -> RowShape:
            return RowShape(length, steps, shared=shared or length)

        # A recurrent state is kept only where a chunk ends, so each prefix is first a prompt's last edge.
        shapes = [BatchShape((known(edge + 3),)), BatchShape((known(2 * edge + 2),))]
        shapes.append(BatchShape((known(2 * edge + 1), known(2 * edge + 7, 2 * edge - 1), known(2 * edge))))
        # Equal blocks at other positions, which only the text before them tells apart.
        shapes += [BatchShape((RowShape(3 * edge + 2, steps, shared=edge, period=edge),))] * 2
        for window in self._windows[:1]:
            past = (window // edge + 1) * edge
            shapes += [BatchShape((known(past + 2),)), BatchShape((known(past + 9, past),))]
        # A shared prefix's first holder ends, and a large prompt wants blocks while another still reads it.
        late = self._calls(2 * edge + 4) + 1
        sharing = RowShape(2 * edge + 4, 2 * self._width + 1, shared=2 * edge + 1)
        large = RowShape(6 * edge - 4, 2, arrives=late + 1)
        reading = RowShape(
            2 * edge + 2, (self._calls(large.length) + 6) * self._width, 2 * edge + 1, arrives=late
        )
        return [*shapes, BatchShape((sharing, reading, large), crowded=True)]

    def _preemptions(self) -> list[BatchShape]:
        """The first row needs a new block while the second decodes; then, while the second is prefilled."""
        block, pool = self._serving.block, self._serving.blocks or 0
        if pool * block > _LARGEST_FILLED_POOL:
            return []
        second = max(1, (pool - 1) // 2) * block if pool else self._edge
        lead = self._calls(second) + 3
        first = (pool - 1) * block - second if pool else self._serving.blocks_for(lead + 1) * block
        in_decode = (
            RowShape(max(1, first - lead), lead + 4),
            RowShape(max(1, second - 1), lead + 4, arrives=1),
        )
        whole = pool or self._serving.blocks_for(2 * self._serving.budget + 2 * self._edge)
        long = RowShape(max(1, whole * block - self._steps), self._steps, arrives=1)
        in_prefill = (RowShape(3, (self._calls(long.length) + 2) * self._width), long)
        return [BatchShape(in_decode, crowded=True), BatchShape(in_prefill, crowded=True)]

    def _rush(self) -> BatchShape:
        """Rows of any length, half of them with a common prefix, for the pairs of events that none plans."""

        def below(limit: int) -> int:
            return int(self._draw() * limit)

        rows = (
            RowShape(1 + below(3 * self._edge), 4 + below(self._edge), row % 2 * self._edge, arrives=below(4))
            for row in range(6)
        )
        return BatchShape(tuple(rows), crowded=True)

    def _coinciding(self) -> BatchShape:
        """Two rows enter a new block in the same step, and a request arrives in each step around that."""
        length = max(1, min(self._edge - 3, self._serving.budget // 2))
        before = -length % self._serving.block + 1  # steps
        arriving = (RowShape(2, 1, arrives=before + offset) for offset in (-1, 0, 1))
        return BatchShape((*[RowShape(length, before + 3)] * 2, *arriving))

    def _calls(self, length: int) -> int:
        """How many steps prefill such a prompt, beside one row that decodes."""
        return -(-length // max(1, self._serving.budget - self._width))
