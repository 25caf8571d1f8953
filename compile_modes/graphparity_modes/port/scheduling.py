"""Takes a port that has a scheduler of its own through one batch, by its `add` and `step`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from graphparity.base.serving import Event
from graphparity.base.workload import Batch
from graphparity.completions import listed_step
from graphparity.errors import CouldNotRun, UsageError, unknown
from graphparity.trace import Guide, Path, Step
from graphparity.workers.serve import heartbeat
from graphparity_modes.inprocess.readout import read_steps
from graphparity_modes.port.logits import as_logits, as_tensor

_MOST_IDLE_STEPS = 100_000  # a prefill in chunks gives no token for a while
_FIRST_SPARE_ID = 10**9  # past every request of a workload


@dataclass(frozen=True)
class PortRequest:
    """What an engine's `add` is given. It is to give exactly `steps` tokens, past any end of text."""

    id: int
    prompt: list[int]
    steps: int


class Scheduling:
    def __init__(self, engine: Any, label: str, vocabulary: int, top_k: int) -> None:
        self._engine, self._label, self._vocabulary, self._top_k = engine, label, vocabulary, top_k
        self._ticks, self._listed, self._spare_ids = count(), 0, count(_FIRST_SPARE_ID)

    def run(self, numbers: range, batch: Batch, guide: Guide | None) -> list[list[Step]]:
        requests = dict(zip(numbers, batch.requests, strict=True))
        steps: dict[int, list[Step]] = {number: [] for number in numbers}
        events: dict[int, dict[str, None]] = defaultdict(dict)  # of each request, since its last token
        coming, idle, abandoned = dict(requests), 0, self._add_abandoned(batch)
        for turn in count():
            running = [n for n in numbers if n not in coming and len(steps[n]) < requests[n].steps]
            if not (running or coming):
                break
            for number in [n for n, request in coming.items() if request.arrives <= turn]:
                self._engine.add(PortRequest(number, list(requests[number].prompt), coming.pop(number).steps))
                events[number] |= dict.fromkeys([str(Event.LATE_ARRIVAL)] if running else [])
            if len(coming) + sum(len(steps[n]) == requests[n].steps for n in numbers) == len(numbers):
                continue  # nothing has arrived that is unfinished
            heartbeat()
            advanced, tick = self._advanced(), next(self._ticks)
            for number, event in self._events():
                events[number][event] = None
            if (idle := 0 if advanced else idle + 1) > _MOST_IDLE_STEPS:
                raise CouldNotRun(f"its step gives no more tokens, and request {running[0]} is not finished")
            decodes = all(steps.get(number) for number, _, _ in advanced)
            path = Path(ran=(self._label,), rows=len(advanced), tick=tick, decode_only=decodes)
            for number, token, scores in (
                each for each in advanced if not abandoned or each[0] != abandoned.id
            ):
                if number not in requests or number in coming or len(steps[number]) >= requests[number].steps:
                    raise CouldNotRun(f"its step gave a token for request {number!r}, which is not running")
                row = guide.row(number, len(steps[number])) if guide else 0
                probes = guide.probes[[row]] if guide else None
                own = replace(path, events=tuple(events.pop(number, ())))
                steps[number].append(self._read(int(token), scores, probes, own))
                if guide and hasattr(self._engine, "feed") and len(steps[number]) < requests[number].steps:
                    self._engine.feed(number, int(guide.tokens[row]))
            if abandoned and (given := sum(each[0] == abandoned.id for each in advanced)):
                if given < abandoned.steps:
                    self._engine.abort(abandoned.id)
                abandoned = None
        if abandoned:
            self._engine.abort(abandoned.id)
        return list(steps.values())

    def _add_abandoned(self, batch: Batch) -> PortRequest | None:
        """A request that leads the batch and is aborted at its first token. It must harm no other."""
        longest = max(batch.requests, key=lambda request: len(request.prompt) + request.steps)
        if not hasattr(self._engine, "abort") or longest.steps < 2:
            return None
        request = PortRequest(next(self._spare_ids), list(longest.prompt[::-1]), longest.steps)
        self._engine.add(request)
        return request

    def _events(self) -> list[tuple[int, str]]:
        told = list(self._engine.events() or ()) if hasattr(self._engine, "events") else []
        if not all(isinstance(each, tuple | list) and len(each) == 2 for each in told):
            raise UsageError("the port's events must return a list of (id, event)")
        if strays := [event for _, event in told if event not in list(Event)]:
            raise unknown("event", str(strays[0]), list(map(str, Event)))
        return [(number, str(event)) for number, event in told]

    def _advanced(self) -> list[tuple[Any, ...]]:
        answer = list(self._engine.step() or ())
        if not all(isinstance(each, tuple | list) and len(each) == 3 for each in answer):
            raise UsageError(
                "the port's step must return a list of (id, token, logits), "
                "in which a dict of log-probabilities by token id may stand for the logits"
            )
        return answer

    def _read(self, token: int, scores: Any, probes: Any, path: Path) -> Step:
        if not 0 <= token < self._vocabulary:
            raise CouldNotRun(f"its step gave {token}, which is no token id")
        if not isinstance(scores, Mapping):
            logits = as_logits(as_tensor(scores).reshape(1, -1), 1, self._vocabulary)
            return read_steps(logits, [token], self._top_k, probes, path)[0]
        top = {int(id_): float(value) for id_, value in scores.items()}
        self._listed = self._listed or min(len(top), self._top_k)
        if token not in top or len(top) < self._listed:
            raise UsageError(
                f"each of the port's steps must list {self._listed} tokens, and among them its own"
            )
        return listed_step(token, top, self._listed, path)
