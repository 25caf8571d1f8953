"""The shapes of a built workload. Each batch is there for a trigger that real faults have needed.

Under a compiler, graphs are the cost and tokens are nearly free. So a batch of one has one prompt length,
and only short batches shrink to one row: the whole plan then needs few graphs.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphparity.base.inputs import CONVERSATIONS
from graphparity.case import Case
from graphparity.mode import Traits
from graphparity.runner import UNKNOWN_VOCABULARY, Facts
from graphparity.workloads.schedules import BatchShape, RowShape, Schedules

# Engines pad to powers of two, so a mode without buckets is tried at the same sizes.
USUAL_BUCKETS = (1, 2, 4, 8)
LONG_DECODE = 128
WHOLE_BLOCKS = 256
OPENING_BATCHES = 4  # one row, and then over, at and under the largest bucket
WIDE_BATCHES = (33, 65)  # one row more than the tiles that kernels cut a batch into
TILES = (8, 16, 32, 64, 128)  # that kernels cut a prefill's tokens into
# Each leaves one token for a last tile: by its width, with a mask and with none, and then by all its tokens.
_TAILS = ((9, 5), (17, 9), (33, 33), (65, 33), (129, 65), (129, 129), (43, 17, 9))
_LONGEST_TURN, _LARGEST_BUDGET = 48, 8192
_SCORED_LENGTHS = ((140,), (37, 19))  # a batch with no padding, and one with some
_SMALL_MODEL = 20_000_000  # weights; below this, twice the furthest position costs next to nothing


@dataclass(frozen=True)
class Reach:
    steps: int
    buckets: int  # how many of them are tried
    long_decode: int
    boundaries: tuple[int, ...]  # positions that a decode crosses
    widest_window: int
    rounds: int
    wide_batches: tuple[int, ...] = WIDE_BATCHES
    scored_positions: int = 64


REACH = {
    "quick": Reach(
        steps=4,
        buckets=2,
        long_decode=0,
        boundaries=(),
        widest_window=128,
        rounds=1,
        wide_batches=(),
        scored_positions=8,
    ),
    "default": Reach(6, 6, LONG_DECODE + 4, (256, 512, 1024), widest_window=4096, rounds=1),
    "thorough": Reach(12, 64, 4 * LONG_DECODE + 4, (256, 512, 1024, 2048, 4096), 32768, rounds=3),
}


def aim(traits: Traits) -> Traits:
    """The traits that a workload is built for. Modes with equal ones share a workload and a reference."""
    return replace(traits, buckets=traits.buckets or USUAL_BUCKETS)


def is_small(facts: Facts) -> bool:
    return 0 < facts.weight_count < _SMALL_MODEL


def compiles_lightly(case: Case) -> bool:
    """Whether a twin may compile fewer graphs than its check. Only the built workload is sure to use them."""
    return case.effort != "thorough" and case.prompts is None and case.batch_size != 1


def scores_in_step_parts(case: Case) -> bool:
    """Whether prompts are scored through a mode's step parts. That costs a compiler one more graph."""
    return case.effort == "thorough"


def plan_shapes(case: Case, traits: Traits, facts: Facts) -> list[BatchShape]:
    planner = _Planner(case, aim(traits), facts)
    shapes = planner.few_shapes() if traits.costly_shapes else planner.all_triggers()
    if traits.serving:
        windows = [window for window in facts.windows if window <= REACH[case.effort].widest_window]
        shapes[-1:-1] = Schedules(traits.serving, traits.draft_length, windows, case.seed).all_triggers()
    return fitted(shapes, case, traits, facts)


def fitted(shapes: Sequence[BatchShape], case: Case, traits: Traits, facts: Facts) -> list[BatchShape]:
    """Keep each batch within its size, and each row inside the context and the pool."""
    serving, size = traits.serving, case.batch_size or max(len(shape.rows) for shape in shapes)
    room = min(facts.context, serving.blocks * serving.block if serving and serving.blocks else facts.context)

    def fit(row: RowShape) -> RowShape:
        steps = min(row.steps, room)
        return replace(row, length=min(row.length, room - steps + 1), steps=steps)

    return [replace(shape, rows=tuple(map(fit, shape.rows[:size]))) for shape in shapes]


class _Planner:
    def __init__(self, case: Case, traits: Traits, facts: Facts) -> None:
        self._case, self._traits, self._facts = case, traits, facts
        self._reach = REACH[case.effort]
        self._draw = random.Random(case.seed).random
        self._steps = case.steps or (32 if traits.draft_length else self._reach.steps)
        self._is_lean = case.effort == "default" and not (case.steps or traits.draft_length)
        self._long_decode = case.steps or self._reach.long_decode
        if self._reach.long_decode and not case.steps:
            self._long_decode = max(self._long_decode, traits.period + 4)

    def all_triggers(self) -> list[BatchShape]:
        steps, sizes = self._steps, self._sizes()
        first = BatchShape((RowShape(12, steps, shared=12),))
        shapes = [first]
        for _ in range(self._reach.rounds):
            # Small, the largest yet, then downwards: each bucket is full, then less than full.
            shapes += [
                BatchShape(self._mixed(size, brief=self._is_lean and size != sizes[0])) for size in sizes
            ]
            full = self._mixed(min(4, sizes[0]), brief=self._is_lean)
            shapes += [
                BatchShape(full),
                BatchShape(full[::-1]),
                BatchShape(full[::-1]),
                self._staggered(sizes[0]),
            ]
        shapes.append(BatchShape((RowShape(1, steps),)))
        shapes.append(BatchShape((RowShape(1, steps),) * 3))
        if draft := self._traits.draft_length:
            shapes.append(BatchShape((RowShape(draft + 1, steps),) * 2))
            shapes.append(BatchShape(tuple(replace(row, stops=True) for row in self._mixed(sizes[0]))))
        # Prompts part from earlier ones inside the first cache block, and again after two whole blocks.
        shared = BatchShape(
            self._with_edge_ids(RowShape(10, steps, shared=9), RowShape(40, steps, shared=33))
        )
        shapes += [shared, *self._wide(), *self._scored(), *self._landmarks(), *self._far_positions()]
        # Every other width leaves a kernel a tail; this one leaves it none. It is long, yet has no mask.
        shapes += [BatchShape((RowShape(WHOLE_BLOCKS, steps),) * 2)] * bool(self._reach.boundaries)
        shapes += [*self._tile_edges(), *self._past_budgets()]
        long_decode = max(steps, self._long_decode)
        longest = BatchShape((RowShape(29, long_decode), RowShape(45, long_decode, shared=45)))
        return [*shapes, longest, *self._conversations(), replace(first, reload_weights=True)]

    def _conversations(self) -> list[BatchShape]:
        """Two second turns, whose first answers cross into a new block. Two more begin on used caches.

        Those are the longest, so that a cache which kept its length gives wrong numbers, and no crash.
        """
        if CONVERSATIONS not in self._facts.abilities or self._facts.context < _LONGEST_TURN:
            return []
        steps = min(self._steps, 4)
        turns = (((14, 1), (30, 2)), ((41, 2), (35, 1)), ((46, 3), (44, 4)))
        return [
            BatchShape(tuple(RowShape(length, min(steps, 4 - turn), conversation=n) for length, n in rows))
            for turn, rows in enumerate(turns)
        ]

    def few_shapes(self) -> list[BatchShape]:
        """A plan of three prefill and three decode shapes, for a mode that recompiles for each shape."""
        steps = self._steps
        first = BatchShape((RowShape(12, steps, shared=12),))
        four = tuple(RowShape(length, steps) for length in (30, 1, 17, self._traits.draft_length + 2))
        long_decode = tuple(replace(row, steps=max(steps, self._long_decode)) for row in four)
        far = (self._far_positions() or self._landmarks())[-1:]
        pair = [BatchShape(shape.rows[:2]) for shape in far]
        fours = [BatchShape(four), BatchShape(self._with_edge_ids(*four[::-1])), BatchShape(long_decode)]
        return [first, *fours, *pair, *self._scored(), replace(first, reload_weights=True)]

    def _sizes(self) -> list[int]:
        """Batch sizes just over, at and just under each bucket, largest first."""
        buckets = list(self._traits.buckets)
        while len(buckets) > self._reach.buckets:
            del buckets[int(self._draw() * (len(buckets) - 1))]  # the largest always stays
        sizes = {bucket + offset for bucket in buckets for offset in (1, 0, -1)}
        return sorted(sizes - {0, 1}, reverse=True)

    def _mixed(self, size: int, brief: bool = False) -> tuple[RowShape, ...]:
        """Rows of other lengths. A `brief` batch is there for its size alone, so it is half as wide."""
        steps, usual, longest = (self._steps - 2, 6, 8) if brief else (self._steps, 14, 16)
        lengths = [2 + int(self._draw() * usual) for _ in range(size)]
        lengths[int(self._draw() * size)] = longest + int(self._draw() * (usual - 2) / 2)
        # A prompt that repeats itself gives a speculator something to propose.
        repeats = self._traits.draft_length > 0
        return tuple(
            RowShape(length + 12, self._steps, period=3 + row % 4)
            if repeats and row % 2
            else RowShape(length, steps)
            for row, length in enumerate(lengths)
        )

    def _staggered(self, largest: int) -> BatchShape:
        """A batch whose rows end one by one, never the last first, so it drops through smaller buckets."""
        size = min(largest, 5 if self._case.effort == "quick" else 9, self._case.batch_size or largest)
        longest = self._case.steps or max(self._steps, size + 3)
        ends = [max(1, longest - size + turn) for turn in range(size)]
        ends[-1] = longest
        ends = ends[0::2][::-1] + ends[1::2] if size > 2 else ends
        lengths = [1, *(row.length for row in self._mixed(size, self._is_lean)[1:])]
        return BatchShape(tuple(map(RowShape, lengths, ends)))

    def _with_edge_ids(self, first: RowShape, second: RowShape, *others: RowShape) -> tuple[RowShape, ...]:
        """These rows, of which two end with the ids that text never holds: the last and the first."""
        if (vocabulary := self._facts.vocabulary) != UNKNOWN_VOCABULARY:
            first = replace(first, last_id=vocabulary - 1)
        return first, replace(second, last_id=0), *others

    def _wide(self) -> list[BatchShape]:
        """Many rows of a few tokens. The first batch has no padding, so the model gets no mask for it."""
        steps = min(self._steps, 3 if self._traits.draft_length else 2)
        if serving := self._traits.serving:  # only one-token prompts let so many rows into a step
            fitting = [size for size in self._reach.wide_batches if size <= serving.budget]
            return [BatchShape((RowShape(1, steps),) * size) for size in fitting]
        return [
            BatchShape(tuple(RowShape(2 + row % 2 * padded, steps) for row in range(size)))
            for padded, size in enumerate(self._reach.wide_batches)
        ]

    def _tile_edges(self) -> list[BatchShape]:
        """Prefills that end one token past a tile, and one of whole blocks that has a mask."""
        if self._traits.serving or not self._reach.boundaries:  # a scheduler chooses its own widths
            return []
        steps = min(self._steps, 3 if self._traits.draft_length else 2)
        edges = (*_TAILS, (WHOLE_BLOCKS, WHOLE_BLOCKS // 2))
        return [BatchShape(tuple(RowShape(length, steps) for length in lengths)) for lengths in edges]

    def _past_budgets(self) -> list[BatchShape]:
        """An engine's whole chunk, and then a short tail."""
        most = min(self._facts.context - 8, _LARGEST_BUDGET) if self._reach.boundaries else 0
        budgets = sorted(each for each in {self._traits.budget, self._facts.budget} if 0 < each <= most)
        return [BatchShape((RowShape(budget + 3, min(self._steps, 3)),)) for budget in budgets]

    def _scored(self) -> list[BatchShape]:
        if self._traits.whole_requests or not self._facts.scores_prompts:
            return []
        each = self._reach.scored_positions // len(_SCORED_LENGTHS)
        return [
            BatchShape(tuple(RowShape(length, 1, scored=each // len(rows)) for length in rows))
            for rows in _SCORED_LENGTHS
        ]

    def _landmarks(self) -> list[BatchShape]:
        """For each position that the config names, one batch with rows on both sides of it."""
        facts, shapes = self._facts, []
        for position in sorted({*facts.windows, *facts.landmarks}):
            if 4 < position <= min(self._reach.widest_window, facts.context - 8):
                is_cheap = position < 256 or (position == 256 and position in facts.windows)
                offsets: tuple[int, ...] = (-2, 1, -1, 0) if is_cheap else (-2, 1)
                if position == facts.table_switch:  # the reference itself would get a near row wrong
                    offsets = (1,)
                shapes.append(
                    BatchShape(tuple(RowShape(position + offset, self._steps) for offset in offsets))
                )
        return shapes

    def _far_positions(self) -> list[BatchShape]:
        """Decodes that cross each boundary, in pairs of like length so that little of them is padding."""
        context = self._facts.context
        wanted = self._reach.boundaries
        if is_small(self._facts):
            wanted += tuple(2 * boundary for boundary in wanted[-1:])
        boundaries = sorted({min(boundary, context) for boundary in wanted}, reverse=True)
        if self._case.effort == "default" and not self._traits.costly_shapes and len(boundaries) % 2:
            boundaries = boundaries[:-1] or boundaries  # the batch of whole blocks decodes across the last
        rows = [RowShape(max(1, boundary - 2), self._steps) for boundary in boundaries]
        rows += [RowShape(63, self._steps)] * (len(rows) % 2)
        return [BatchShape(tuple(rows[i : i + 2])) for i in range(0, len(rows), 2)][::-1]
