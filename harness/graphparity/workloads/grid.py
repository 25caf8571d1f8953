"""The proposals that scorers are tried on: one batch for each cell of the grid, cut from natural text."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from graphparity.base.workload import Batch, Request, Workload
from graphparity.runner import Facts
from graphparity.trace import Guide

BATCH_SIZES = (1, 2, 4, 8, 16)
PROPOSAL_LENGTHS = (1, 3, 5)
BLOCK = 32
_WIDEST_WINDOW = 4096


@dataclass(frozen=True)
class GridCell:
    name: str
    rows: tuple[tuple[int, int], ...]  # each row's context length and proposal length


def grid_cells(sizes: Sequence[int], lengths: Sequence[int], facts: Facts, seed: int) -> list[GridCell]:
    draw, longest = random.Random(seed).random, max(2, *lengths)

    def usual(name: str, proposed: Sequence[int]) -> GridCell:
        return GridCell(name, tuple((2 + int(draw() * 18), count) for count in proposed))

    def across(name: str, edge: int) -> Iterator[GridCell]:
        """A cell whose rows put `edge` before, at each end of, and in the middle of the proposal."""
        starts = {edge - longest, edge - longest + 1, edge - longest // 2, edge - 1, edge, edge + 1}
        yield GridCell(
            f"proposals across {name} of {edge}", tuple((s, longest) for s in sorted(starts) if s > 0)
        )

    grid = [usual(f"batch {size} with {k} proposed", [k] * size) for size in sizes for k in lengths]
    grid += [
        usual("ragged proposals", [longest, 1, longest // 2 + 1, 1, longest]),
        usual("some proposals empty", [0, longest, 0, 1]),
        usual("every proposal empty", [0, 0, 0]),
        GridCell("a context of one token", ((1, longest), (1, 0), (7, 1))),
        *across("a block", BLOCK),
    ]
    for window in facts.windows:
        if window != BLOCK and window <= _WIDEST_WINDOW:
            grid += across("the window", window)
    return grid


def fits_context(cell: GridCell, facts: Facts) -> bool:
    return all(context + proposed <= facts.context for context, proposed in cell.rows)


def fill_grid(grid: Sequence[GridCell], text: Sequence[int], seed: int) -> tuple[Workload, Guide]:
    """The grid's workload, and a guide with no probes: each proposal plus one token that is never fed."""
    draw = random.Random(seed).random
    batches, followers = [], []
    for cell in grid:
        requests = []
        for context, proposed in cell.rows:
            start = int(draw() * len(text))
            tokens = tuple(islice(cycle(text), start, start + context + proposed + 1))
            requests.append(Request(tokens[:context], steps=proposed + 1))
            followers.append(tokens[context:])
        batches.append(Batch(tuple(requests)))
    offsets, flat = np.cumsum([0, *map(len, followers)]), np.concatenate(followers)
    return Workload(tuple(batches)), Guide(offsets, flat, np.zeros((len(flat), 0), dtype=np.int64))
