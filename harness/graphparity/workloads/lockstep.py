"""A workload for a decoder whose rows must all stand at the same positions."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, groupby, islice

from graphparity.base.part import Traits
from graphparity.base.workload import Batch, Workload


def in_lockstep(workload: Workload, traits: Traits, context: int, stretch: bool) -> Workload:
    """With `stretch`, short prompts grow, so that batches keep their sizes. Otherwise batches are split."""
    if traits.serving:  # its scheduler puts such rows together itself
        return workload
    batches = (_stretched(b, context) if stretch and not b.scored else b for b in workload.batches)
    return Workload(tuple(piece for batch in batches for piece in _split(batch, bool(traits.draft_length))))


def _stretched(batch: Batch, context: int) -> Batch:
    width = batch.width
    requests = (
        replace(r, prompt=tuple(islice(cycle(r.prompt), width)), steps=min(r.steps, context - width + 1))
        for r in batch.requests
    )
    return replace(batch, requests=tuple(requests))


def _split(batch: Batch, alone: bool) -> Iterator[Batch]:
    """Rows that speculate move apart, so each runs `alone`."""
    lengths = [row if alone else len(batch.requests[row].prompt) for row in batch.carriers]
    for _, run in groupby(zip(lengths, batch.requests, strict=True), lambda each: each[0]):
        yield replace(batch, requests=tuple(request for _, request in run))
