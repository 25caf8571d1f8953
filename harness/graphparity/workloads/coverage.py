"""Which buckets, boundaries and transitions the compared steps reached, and which they did not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from graphparity.base.check import Coverage
from graphparity.base.part import Traits
from graphparity.base.runner import Facts
from graphparity.base.workload import Batch, Workload
from graphparity.workloads.shapes import LONG_DECODE, WHOLE_BLOCKS

_BOUNDARIES = (16, 32, 64, 128, 256, 512, 1024)
_SHARED_PREFIX = 8


@dataclass(frozen=True)
class _Ran:
    """One batch as it was compared."""

    prompts: list[tuple[int, ...]]
    steps: list[int]
    reloaded: bool

    @property
    def decode_sizes(self) -> list[int]:
        """How many rows were running, at each decode step where that changed."""
        return [sum(steps >= end for steps in self.steps) for end in sorted(set(self.steps) - {0, 1})]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.prompts), max(map(len, self.prompts))


def measure_coverage(
    workload: Workload, compared: Sequence[int], traits: Traits, facts: Facts, ran: Facts
) -> Coverage:
    """The triggers reached and missed. `compared` is steps by request; `ran`, the candidate's facts."""
    batches = [
        _Ran([r.prompt for r in batch.requests], [compared[i] for i in rows], batch.reload_weights)
        for rows, batch in _as_run(workload, ran).numbered()
    ]
    goals = [*_buckets(batches, traits), *_boundaries(batches, traits, facts), *_transitions(batches)]
    return Coverage(
        reached=tuple(name for name, reached in goals if reached),
        missed=tuple(name for name, reached in goals if not reached),
    )


def _as_run(workload: Workload, facts: Facts) -> Workload:
    """The workload as it really ran: an engine reloads no weights, and may split a batch."""
    size = facts.largest_batch or len(workload.requests)
    return Workload(
        tuple(
            Batch(batch.requests[first : first + size], batch.reload_weights and facts.reloads_weights)
            for batch in workload.batches
            for first in range(0, len(batch.requests), size)
        )
    )


def _buckets(batches: list[_Ran], traits: Traits) -> Iterator[tuple[str, bool]]:
    sizes = [size for batch in batches for size in batch.decode_sizes]
    for below, bucket in pairwise((0, *traits.buckets)):
        yield f"bucket {bucket} full", bucket in sizes
        if bucket - below > 1:
            yield f"bucket {bucket} padded", any(below < size < bucket for size in sizes)
            after = sizes[sizes.index(bucket) :] if bucket in sizes else []
            yield f"bucket {bucket} full, then padded", any(below < size < bucket for size in after)
    if traits.buckets:
        yield "a batch above the largest bucket", any(size > traits.buckets[-1] for size in sizes)
    yield "decode with one row", 1 in sizes
    yield "decode with several rows", any(size > 1 for size in sizes)


def _boundaries(batches: list[_Ran], traits: Traits, facts: Facts) -> Iterator[tuple[str, bool]]:
    rows = [(len(p), steps) for batch in batches for p, steps in zip(batch.prompts, batch.steps, strict=True)]

    def crossed(position: int) -> bool:
        return any(length <= position < length + steps - 1 for length, steps in rows)

    for boundary in _BOUNDARIES:
        if boundary < facts.context:
            yield f"decode across position {boundary}", crossed(boundary)
    for window in facts.windows:
        if window < facts.context:
            yield f"decode across the window of {window}", crossed(window)
            yield f"a prompt longer than the window of {window}", any(length > window for length, _ in rows)
    if facts.context > WHOLE_BLOCKS:
        yield "a prefill of whole blocks", any(batch.shape[1] % WHOLE_BLOCKS == 0 for batch in batches)
    yield f"a decode of {LONG_DECODE} steps", any(steps >= LONG_DECODE for _, steps in rows)
    for length in sorted({1, traits.draft_length + 1}):
        reused = any(batch.shape[1] == length for batch in batches[1:])
        yield f"a {length}-token prefill in a used slot", reused


def _transitions(batches: list[_Ran]) -> Iterator[tuple[str, bool]]:
    sizes = [len(batch.prompts) for batch in batches]
    peak = sizes.index(max(sizes))
    yield "a small batch, the largest, then a smaller one", peak > 0 and min(sizes[peak:]) < sizes[peak]
    same_shape = (a.shape == b.shape and a.prompts != b.prompts for a, b in pairwise(batches))
    yield "the same shape with other content", any(same_shape)
    yield "mixed lengths in one batch", any(len(set(map(len, batch.prompts))) > 1 for batch in batches)
    early = (any(a < b for a, b in pairwise(batch.steps)) for batch in batches)
    yield "a row that ends before a later one", any(early)
    seen: dict[tuple[int, ...], int] = {}
    again = (seen.setdefault(p, n) < n - 1 for n, batch in enumerate(batches) for p in batch.prompts)
    yield "a prompt repeated after others", any(again)
    openings = {prompt: prompt[:_SHARED_PREFIX] for batch in batches for prompt in batch.prompts}
    yield "a shared prefix", len(set(openings.values())) < len(openings)
    yield "weights reloaded between batches", any(batch.reloaded for batch in batches[1:])
