"""Shrinks a failing workload to the fewest batches, rows, steps and tokens that still fail."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from graphparity.base.inputs import PLAIN
from graphparity.base.judgement import Finding
from graphparity.base.words import plural
from graphparity.base.workload import Batch, Request, Workload

T = TypeVar("T")

# Runs a workload, and returns its first finding. The caller keeps each workload that has one.
Fails = Callable[[Workload], Finding | None]


class Shrinker:
    def __init__(self, workload: Workload, finding: Finding, fails: Fails) -> None:
        self._workload, self._finding, self._fails = workload, finding, fails
        self._passed: set[Workload] = set()

    def shrink(self) -> None:
        self._fewer_batches()
        self._cap(lambda request: request.steps, _with_steps, guess=(self._finding.step or 0) + 1)
        self._fewer_rows()
        self._fewer_events()
        self._cap(lambda request: len(request.prompt), _with_tokens, guess=1)
        self._cap(lambda request: request.steps, _with_steps, guess=(self._finding.step or 0) + 1)

    def _adopt(self, batches: Sequence[Batch]) -> bool:
        if (workload := Workload(tuple(batches))) == self._workload:
            return True
        if workload in self._passed or (finding := self._fails(workload)) is None:
            self._passed.add(workload)
            return False
        self._workload, self._finding = workload, finding
        return True

    def _failing(self) -> tuple[int, int]:
        """The batch and row of the finding."""
        request = min(self._finding.request or 0, len(self._workload.requests) - 1)
        numbered = enumerate(self._workload.numbered())
        return next((index, request - rows.start) for index, (rows, _) in numbered if request in rows)

    def _fewer_batches(self) -> None:
        *earlier, last = self._workload.batches[: self._failing()[0] + 1]
        # What one earlier batch left behind is the usual cause, and most often the one just before.
        if not any(self._adopt([*few, last]) for few in ([], earlier[-1:], earlier[:1])):
            self._adopt([*earlier, last])
            _fewest(list(self._workload.batches), lambda few: bool(few) and self._adopt(few))
        self._adopt([replace(batch, reload_weights=False) for batch in self._workload.batches])

    def _fewer_events(self) -> None:
        for switch in ("updated", "crowded"):
            off: dict[str, Any] = {switch: False}
            self._adopt([replace(batch, **off) for batch in self._workload.batches])
        for name in ("conversation", "adapter"):
            plain: dict[str, Any] = {name: getattr(PLAIN, name)}
            self._adopt(
                [
                    replace(
                        b, requests=tuple(replace(r, inputs=replace(r.inputs, **plain)) for r in b.requests)
                    )
                    for b in self._workload.batches
                ]
            )
        self._cap(lambda request: request.arrives + 1, _with_arrival, guess=1)

    def _fewer_rows(self) -> None:
        for index in reversed(range(len(self._workload.batches))):
            requests = self._workload.batches[index].requests
            batch, row = self._failing()
            if not self._adopt_rows(index, [requests[row if batch == index else 0]]):
                _fewest(list(requests), partial(self._adopt_rows, index))

    def _adopt_rows(self, index: int, requests: Sequence[Request]) -> bool:
        if not requests:
            return False
        batches = list(self._workload.batches)
        batches[index] = replace(batches[index], requests=tuple(requests))
        return self._adopt(batches)

    def _cap(
        self, size: Callable[[Request], int], cut: Callable[[Request, int], Request], guess: int
    ) -> None:
        """Find the lowest cap on `size` that still fails: for all requests at once, then for each batch."""
        every = range(len(self._workload.batches))
        for chosen in [every, *([index] for index in every if len(every) > 1)]:

            def adopt(cap: int, chosen: Sequence[int] = chosen) -> bool:
                return self._adopt(
                    [
                        replace(batch, requests=tuple(cut(r, cap) for r in batch.requests))
                        if i in chosen
                        else batch
                        for i, batch in enumerate(self._workload.batches)
                    ]
                )

            _lowest(max(size(r) for i in chosen for r in self._workload.batches[i].requests), guess, adopt)


def _with_steps(request: Request, cap: int) -> Request:
    return replace(request, steps=min(request.steps, cap))


def _with_arrival(request: Request, cap: int) -> Request:
    return replace(request, arrives=min(request.arrives, cap - 1))


def _with_tokens(request: Request, cap: int) -> Request:
    return replace(request, prompt=request.prompt[: max([cap, *(x.end + 1 for x in request.inputs.images)])])


def _lowest(highest: int, guess: int, adopt: Callable[[int], bool]) -> None:
    """Bisect for the lowest value that `adopt` accepts, trying `guess` and the value below it first."""
    passing, guesses = 0, [guess - 1, guess]
    while highest - passing > 1:
        value = guesses.pop() if guesses else (passing + highest) // 2
        if passing < value < highest:
            passing, highest = (passing, value) if adopt(value) else (value, highest)


def _fewest(items: list[T], adopt: Callable[[list[T]], bool]) -> None:
    """Drop ever smaller runs of items. Bisection would not do: batches of 7 and 3 can fail, 4 pass."""
    width = max(1, len(items) // 2)
    while width:
        smaller = next(filter(adopt, _without_runs(items, width)), None)
        items, width = (items, width // 2) if smaller is None else (smaller, min(width, len(smaller)))


def _without_runs(items: list[T], width: int) -> Iterator[list[T]]:
    for start in reversed(range(0, len(items), width)):
        yield items[:start] + items[start + width :]


def trigger_in_words(workload: Workload, finding: Finding) -> str:
    batches = []
    for batch in workload.batches:
        longest = batch.width
        details = [f"{'up to ' if len(batch.rows) > 1 else ''}{plural(longest, 'prompt token')}"] * (
            longest > 1
        )
        details += ["after the same weights are loaded again"] * batch.reload_weights
        details += ["with the prompt's positions scored"] * batch.scored
        details += ["on updated weights"] * batch.updated
        details += ["arriving apart"] * any(request.arrives for request in batch.requests)
        details += ["in a crowded cache"] * batch.crowded
        details += dict.fromkeys(words for request in batch.requests for words in request.inputs.words)
        batches.append(f"a batch of {len(batch.rows)}" + (f" ({', '.join(details)})" if details else ""))
    when = f"decode step {finding.step}" if finding.step else "prefill"
    when = "a prompt position" if finding.kind.startswith("prompt-") else when
    return f"{', then '.join(batches)}; fails at {when}" + f" ({finding.schedule})" * bool(finding.schedule)
