"""Batches of token-id requests, in order: many faults live in what the last batch left behind."""

import hashlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from graphparity.base.inputs import ADAPTERS, IMAGES, PLAIN, Image, Inputs
from graphparity.base.sampling import Sampling
from graphparity.base.schema import fields_to_data, to_data
from graphparity.base.sizes import LARGEST_TOKEN_ID, MAX_STEPS
from graphparity.errors import UsageError

BATCH_SWITCHES = ("reload_weights", "scored", "crowded", "updated")
Answers = Callable[[int], Iterable[int]]  # the tokens that a finished request emitted, by its number


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    steps: int  # counts the prefill token
    stop_ids: tuple[int, ...] = ()
    arrives: int = 0  # under a scheduler: at this step of its batch
    sampling: Sampling | None = None  # None is greedy
    inputs: Inputs = PLAIN

    def __post_init__(self) -> None:
        if not self.prompt or self.steps < 1:
            raise UsageError("a request needs at least one prompt token and one step")
        if not 0 <= self.arrives <= MAX_STEPS:
            raise UsageError(f"a request arrives at a step from 0 to {MAX_STEPS:,}, not {self.arrives}")
        if self.steps > MAX_STEPS:
            raise UsageError(f"a request is over the limit of {MAX_STEPS:,} steps; use fewer")
        if not 0 <= min(self.prompt) <= max(self.prompt) <= LARGEST_TOKEN_ID:
            raise UsageError("a request's prompt holds a number that is no token id; correct it")
        if any(image.end > len(self.prompt) for image in self.inputs.images):
            raise UsageError("a request's image ends after its prompt; correct its start or its length")

    def to_data(self) -> dict[str, Any]:
        data = fields_to_data(self) | ({"inputs": None} if self.inputs == PLAIN else {})
        return {name: value for name, value in data.items() if value is not None}

    @property
    def positions(self) -> int:
        """How many positions it fills: the last token is emitted but never fed."""
        return len(self.prompt) + self.steps - 1

    def ends_with(self, tokens: Sequence[int]) -> bool:
        return len(tokens) >= self.steps or (len(tokens) > 0 and tokens[-1] in self.stop_ids)


@dataclass(frozen=True)
class Batch:
    requests: tuple[Request, ...]
    reload_weights: bool = False  # load the same weights again, in place, before this batch
    # Its requests are positions of prompts, scored in one prefill: a prompt that begins another is read
    # from that one's row. A runner that ignores this, and prefills each, gets the same numbers.
    scored: bool = False
    crowded: bool = False  # under a scheduler: the cache cannot hold all of its requests at once
    updated: bool = False  # it runs on other weights, which are loaded in place

    def __post_init__(self) -> None:
        if not self.requests:
            raise UsageError("a batch needs at least one request")
        if self.scored and any(request.steps > 1 for request in self.requests):
            raise UsageError("a scored batch decodes nothing; give each of its requests one step")

    @cached_property
    def carriers(self) -> tuple[int, ...]:
        """For each request, the place of the one in whose row it runs. That is its own, unless scored."""
        prompts = [request.prompt for request in self.requests]
        if not self.scored:
            return tuple(range(len(prompts)))
        longest_first = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        return tuple(next(p for p in longest_first if prompts[p][: len(own)] == own) for own in prompts)

    @cached_property
    def rows(self) -> dict[int, Request]:
        """The requests that get a row of their own, by place."""
        return {place: self.requests[place] for place in sorted(set(self.carriers))}

    @property
    def width(self) -> int:
        """The length of its longest prompt, to which a prefill pads the others."""
        return max(len(request.prompt) for request in self.requests)

    @property
    def prefill_tokens(self) -> int:
        return len(self.rows) * self.width


@dataclass(frozen=True)
class Workload:
    batches: tuple[Batch, ...]

    @cached_property
    def requests(self) -> tuple[Request, ...]:
        return tuple(request for batch in self.batches for request in batch.requests)

    @cached_property
    def scored(self) -> tuple[bool, ...]:
        """For each request, whether it is a position of a scored prompt."""
        return tuple(batch.scored for batch in self.batches for _ in batch.requests)

    @property
    def updates_weights(self) -> bool:
        return any(batch.updated for batch in self.batches)

    @cached_property
    def digest(self) -> str:
        """A hash of the token ids, batches, step counts, adapters and images, and of nothing else."""
        content = [
            [[r.prompt, r.steps, *to_data(r.inputs.key) * any(r.inputs.key)] for r in batch.requests]
            for batch in self.batches
        ]
        return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:16]

    @cached_property
    def needs(self) -> set[str]:
        """The abilities without which a side would answer other requests than these."""
        used = {ADAPTERS: any(r.inputs.adapter for r in self.requests), IMAGES: self.images}
        settings = {request.sampling for request in self.requests}
        return {name for name in used if used[name]}.union(*(each.extras for each in settings if each))

    @cached_property
    def adapters(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (request.inputs.adapter for request in self.requests))))

    @cached_property
    def images(self) -> list[Image]:
        return [image for request in self.requests for image in request.inputs.images]

    def numbered(self, answers: Answers | None = None) -> Iterator[tuple[range, Batch]]:
        """Each batch with the numbers of its requests.

        A side that runs free gives its `answers` so far. Each later turn then begins with the true ones.
        """
        first, said = 0, dict[int, tuple[int, ...]]()
        for batch in self.batches:
            numbers = range(first, first := first + len(batch.requests))
            if said:
                batch = replace(batch, requests=tuple(_after(said, each) for each in batch.requests))
            yield numbers, batch
            for number, request in zip(numbers, batch.requests, strict=True):
                if answers and request.inputs.conversation:
                    answer = (max(0, int(token)) for token in answers(number))
                    said[request.inputs.conversation] = (*request.prompt, *answer)

    def answered(self, answers: Answers) -> "Workload":
        return Workload(tuple(batch for _, batch in self.numbered(answers)))

    def progress_at(self, index: int) -> tuple[str, str, float]:
        return "batch", f"{index + 1} of {len(self.batches)}", self._costs[index] / self._costs[-1]

    @cached_property
    def _costs(self) -> list[int]:
        """Before each batch, and in all. A decode step takes about as long as 16 tokens of a prefill."""
        each = (batch.prefill_tokens + 16 * max(r.steps for r in batch.requests) for batch in self.batches)
        return [0, *accumulate(each)]

    def only(self, requests: Container[int]) -> "Workload":
        """These requests, in their batches and their order."""
        kept = (
            (batch, tuple(self.requests[number] for number in numbers if number in requests))
            for numbers, batch in self.numbered()
        )
        return Workload(tuple(replace(batch, requests=own) for batch, own in kept if own))

    def batch_of(self, request: int) -> Batch:
        return next(batch for numbers, batch in self.numbered() if request in numbers)

    def seat(self, request: int) -> tuple[int, int]:
        """A request's row, and the size of its batch."""
        numbers, batch = next(each for each in self.numbered() if request in each[0])
        return list(batch.rows).index(batch.carriers[request - numbers.start]), len(batch.rows)


def _after(said: dict[int, tuple[int, ...]], request: Request) -> Request:
    earlier = said.get(request.inputs.conversation, ())
    rest = request.prompt[len(earlier) :]
    return replace(request, prompt=earlier + rest) if rest else request
