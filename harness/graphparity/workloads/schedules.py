"""Batches that make a scheduler cut, mix, hit and preempt. They are built from its settings."""

import random
from collections.abc import Sequence
from itertools import cycle

from graphparity.base.serving import Serving
from graphparity.workloads.rows import Row, Shape

_SHORTEST_EDGE = 16  # with tiny blocks, several stand for one
_WIDE_WINDOW = 512  # beyond this, only the edge at the window is tried
_LARGEST_FILLED_POOL = 2048  # positions


class Schedules:
    def __init__(self, serving: Serving, draft_length: int, windows: Sequence[int], seed: int) -> None:
        self._serving, self._width, self._windows = serving, draft_length + 1, windows
        self._edge = serving.blocks_for(_SHORTEST_EDGE) * serving.block
        self._draw = random.Random(seed).random
        self._steps = 2 + self._width

    def all_triggers(self) -> list[Shape]:
        hits = self._hits() if self._serving.prefix_cache else []
        return [*self._chunk_edges(), self._mixed(), *hits, *self._preemptions(), self._rush()]

    def _chunk_edges(self) -> list[Shape]:
        edges = [self._edge + offset for offset in (0, -1, 1)]
        for window in self._windows:
            edges += [window + offset for offset in ((0, -1, 1) if window <= _WIDE_WINDOW else (0,))]
        tails = cycle([1, 5, max(2, self._width)])
        return [self._cut_at(edge, next(tails)) for edge in edges]

    def _cut_at(self, edge: int, tail: int) -> Shape:
        """A row that goes first takes just enough of the budget for a chunk to end at `edge`."""
        taken = -edge % self._serving.budget
        return Shape((*[Row(taken, 1)] * bool(taken), Row(edge + tail, self._steps)))

    def _mixed(self) -> Shape:
        """Prompts of about half the budget keep arriving, while three rows decode."""
        half, arrivals = self._serving.budget // 2 + 1, 8
        decoding = [Row(3 + row, (arrivals + 1) * self._width) for row in range(3)]
        arriving = [Row(half + int(self._draw() * 5), 2, arrives=1 + row // 2) for row in range(arrivals)]
        return Shape((*decoding, *arriving))

    def _hits(self) -> list[Shape]:
        edge, steps = self._edge, self._steps

        def known(length: int, shared: int | None = None) -> Row:
            return Row(length, steps, shared=shared or length)

        # A recurrent state is kept only where a chunk ends, so each prefix is first a prompt's last edge.
        shapes = [Shape((known(edge + 3),)), Shape((known(2 * edge + 2),))]
        shapes.append(Shape((known(2 * edge + 1), known(2 * edge + 7, 2 * edge - 1), known(2 * edge))))
        # Equal blocks at other positions, which only the text before them tells apart.
        shapes += [Shape((Row(3 * edge + 2, steps, shared=edge, period=edge),))] * 2
        for window in self._windows[:1]:
            past = (window // edge + 1) * edge
            shapes += [Shape((known(past + 2),)), Shape((known(past + 9, past),))]
        # A shared prefix's first holder ends, and a large prompt wants blocks while another still reads it.
        late = self._calls(2 * edge + 4) + 1
        sharing = Row(2 * edge + 4, 2 * self._width + 1, shared=2 * edge + 1)
        large = Row(6 * edge - 4, 2, arrives=late + 1)
        reading = Row(2 * edge + 2, (self._calls(large.length) + 6) * self._width, 2 * edge + 1, arrives=late)
        return [*shapes, Shape((sharing, reading, large), crowded=True)]

    def _preemptions(self) -> list[Shape]:
        """The first row needs a new block while the second decodes; then, while the second is prefilled."""
        block, pool = self._serving.block, self._serving.blocks or 0
        if pool * block > _LARGEST_FILLED_POOL:
            return []
        second = max(1, (pool - 1) // 2) * block if pool else self._edge
        lead = self._calls(second) + 3
        first = (pool - 1) * block - second if pool else self._serving.blocks_for(lead + 1) * block
        in_decode = (Row(max(1, first - lead), lead + 4), Row(max(1, second - 1), lead + 4, arrives=1))
        whole = pool or self._serving.blocks_for(2 * self._serving.budget + 2 * self._edge)
        long = Row(max(1, whole * block - self._steps), self._steps, arrives=1)
        in_prefill = (Row(3, (self._calls(long.length) + 2) * self._width), long)
        return [Shape(in_decode, crowded=True), Shape(in_prefill, crowded=True)]

    def _rush(self) -> Shape:
        """Rows of any length, half of them with a common prefix, for the pairs of events that none plans."""

        def below(limit: int) -> int:
            return int(self._draw() * limit)

        rows = (
            Row(1 + below(3 * self._edge), 4 + below(self._edge), row % 2 * self._edge, arrives=below(4))
            for row in range(6)
        )
        return Shape(tuple(rows), crowded=True)

    def _calls(self, length: int) -> int:
        """How many steps prefill such a prompt, beside one row that decodes."""
        return -(-length // max(1, self._serving.budget - self._width))
