"""From a case to a workload: the user's prompts, or shapes aimed at the mode and filled with text."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, groupby, islice
from typing import cast

from graphparity.base.inputs import Inputs
from graphparity.base.sizes import require_comparable_size
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.errors import UsageError
from graphparity.mode import Traits
from graphparity.runner import Facts
from graphparity.workloads.inputs import with_adapters, with_images
from graphparity.workloads.schedules import BatchShape, RowShape
from graphparity.workloads.shapes import plan_shapes
from graphparity.workloads.text import PASSAGES

Encode = Callable[[Sequence[str]], list[list[int]]]

DEFAULT_BATCH_SIZE = 8
DEFAULT_STEPS = 16
DEFAULT_SPECULATIVE_STEPS = 32
_STOP_TOKENS = 24
_MOST_DRAWS = 50
_REPEATED = 4


def build_workload(case: Case, traits: Traits, facts: Facts, encode: Encode) -> Workload:
    """Build a case's workload. Any chat among its prompts must already be token ids."""
    workload = (_from_shapes if case.prompts is None else from_prompts)(case, traits, facts, encode)
    workload = with_asked_inputs(workload, case, traits, facts, encode)
    if not facts.ragged:
        workload = in_lockstep(workload, traits, facts.context, stretch=case.prompts is None)
    return _with_update(workload, traits) if case.update_weights else workload


def with_asked_inputs(
    workload: Workload, case: Case, traits: Traits, facts: Facts, encode: Encode
) -> Workload:
    if case.images or (case.images is None and facts.image_forms and not (traits.text_only or case.prompts)):
        text = _Text(encode, case.seed)
        workload = with_images(workload, case, traits, facts, text.words)
    if names := case.adapter_names:
        workload = with_adapters(workload, names, case)
    return workload


def _with_update(workload: Workload, traits: Traits) -> Workload:
    """The second half runs on other weights, after the first batches again, which left things behind."""
    half = (len(workload.batches) + 1) // 2
    before, after = workload.batches[:half], workload.batches[half:]
    after = (*before[:_REPEATED], *after)
    if traits.serving:  # the same prompts on both sides of the update, so that their blocks are still cached
        cached = [b for b in workload.batches if not b.scored and b.width > traits.serving.block]
        again = sorted(cached, key=lambda batch: batch.prefill_tokens)[:1]
        before, after = (*before, *again), (*again, *after)
    return Workload((*before, *(replace(batch, updated=True) for batch in after)))


def _from_shapes(case: Case, traits: Traits, facts: Facts, encode: Encode) -> Workload:
    if case.steps and case.steps > facts.context:
        raise UsageError(
            f"{case.steps} steps do not fit {case.model}'s context of {facts.context}; use fewer"
        )
    return filled(plan_shapes(case, traits, facts), case, encode)


def filled(shapes: Sequence[BatchShape], case: Case, encode: Encode) -> Workload:
    steps = sum(row.scored or row.steps for shape in shapes for row in shape.rows)
    require_comparable_size(steps, case.top_k)
    text = _Text(encode, case.seed)
    return Workload(tuple(map(text.batch, shapes)))


def from_prompts(case: Case, traits: Traits, facts: Facts, encode: Encode) -> Workload:
    prompts = cast(tuple[str | tuple[int, ...], ...], case.prompts)
    encoded = iter(encode([prompt for prompt in prompts if isinstance(prompt, str)]))
    default_steps = DEFAULT_SPECULATIVE_STEPS if traits.draft_length else DEFAULT_STEPS
    answers = encode(case.golden_answers or ())
    requests = []
    for number, prompt in enumerate(prompts, start=1):
        ids = tuple(next(encoded)) if isinstance(prompt, str) else prompt
        _require_fit(ids, number, case, facts)
        # Enough for the whole answer, even if the model spells it with a few more tokens.
        needed = len(answers[number - 1]) * 5 // 4 + 1 if answers else 1
        requests.append(
            Request(ids, min(max(case.steps or default_steps, needed), facts.context - len(ids) + 1))
        )
    require_comparable_size(sum(request.steps for request in requests), case.top_k)
    workload = in_batches(requests, case)
    return Workload(tuple(map(_as_traffic, workload.batches))) if traits.serving else workload


def _as_traffic(batch: Batch) -> Batch:
    """One request arrives at each step, and not all fit the cache."""
    return Batch(tuple(replace(each, arrives=row) for row, each in enumerate(batch.requests)), crowded=True)


def in_batches(requests: Sequence[Request], case: Case) -> Workload:
    size = case.batch_size or DEFAULT_BATCH_SIZE
    return Workload(tuple(Batch(tuple(requests[i : i + size])) for i in range(0, len(requests), size)))


def _require_fit(ids: tuple[int, ...], number: int, case: Case, facts: Facts) -> None:
    if not ids:
        raise UsageError(f"prompt {number} is empty once tokenised; give it at least one token")
    if strays := [token for token in ids if not 0 <= token < facts.vocabulary]:
        raise UsageError(
            f"prompt {number} has the token id {strays[0]}, but {case.model}'s ids "
            f"run from 0 to {facts.vocabulary - 1}; correct it"
        )
    room = facts.context - len(ids) + 1
    if room < (case.steps or 1):
        fix = "shorten it" if room < 1 else f"shorten it, or use at most {room} steps"
        raise UsageError(
            f"prompt {number} has {len(ids)} tokens, too long for {case.model}'s "
            f"context of {facts.context}; {fix}"
        )


class _Text:
    """Cuts prompts of exact lengths from the passages, each from another place."""

    def __init__(self, encode: Encode, seed: int) -> None:
        self._opening, whole = encode(["", "\n\n".join(PASSAGES)])
        self._stream = whole[len(self._opening) :]
        # random() alone is promised to stay the same across Python versions.
        self._draw = random.Random(seed).random
        self._starts = cycle(self._shuffled(range(len(self._stream))))
        self._shared_start = next(self._starts)

    def batch(self, shape: BatchShape) -> Batch:
        requests = self._requests(shape.rows)
        if not any(row.scored for row in shape.rows):
            return Batch(requests, shape.reload_weights, crowded=shape.crowded)
        positions = (
            Request(request.prompt[:length], 1)
            for row, request in zip(shape.rows, requests, strict=True)
            for length in self._scored_lengths(row)
        )
        return Batch(tuple(positions), scored=True)

    def words(self, length: int) -> list[int]:
        return self._cut(next(self._starts), length)

    def _scored_lengths(self, row: RowShape) -> list[int]:
        """A sample of a prompt's positions that holds its last two and its first."""
        ends = [row.length, max(1, row.length - 1), 1]
        return sorted(list(dict.fromkeys(ends + self._shuffled(range(1, row.length))))[: row.scored])

    def _shuffled(self, numbers: range) -> list[int]:
        return sorted(numbers, key=lambda _: self._draw())

    def _requests(self, rows: Sequence[RowShape]) -> tuple[Request, ...]:
        """A request for each row, all distinct if the text allows: equal rows would hide a mix-up."""
        made: list[Request] = []
        for row in rows:
            drawn = [self._request(row)]
            while any(other.prompt == drawn[-1].prompt for other in made) and len(drawn) < _MOST_DRAWS:
                drawn.append(self._request(row))
            made.append(drawn[-1])
        return tuple(made)

    def _request(self, row: RowShape) -> Request:
        opening = self._opening if row.length > len(self._opening) else []
        start = self._shared_start if row.shared and row.period else next(self._starts)
        own = cycle(self._cut(start, row.period or row.length))
        words = chain(self._cut(self._shared_start, row.shared), own)
        prompt = (*opening, *islice(words, row.length - len(opening)))
        if row.last_id is not None:
            prompt = (*prompt[:-1], row.last_id)
        # Common tokens, and the prompt's last, which a repeating prompt comes back to in mid-proposal.
        stops = {prompt[-1], *self._cut(next(self._starts), _STOP_TOKENS)} if row.stops else set()
        return Request(prompt, row.steps, tuple(sorted(stops)), row.arrives, inputs=Inputs(row.conversation))

    def _cut(self, start: int, length: int) -> list[int]:
        return list(islice(cycle(self._stream), start, start + length))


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
