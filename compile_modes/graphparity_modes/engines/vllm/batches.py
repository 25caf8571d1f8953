"""Hands vLLM a batch so that it can form, and reads from the worker's journal what really ran."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphparity.base.completions import Completion
from graphparity.base.serving import Event
from graphparity.base.trace import Path
from graphparity.base.workload import Request
from graphparity.workers.serve import heartbeat
from graphparity_modes.engines.driving import Ask
from graphparity_modes.engines.passes import follow_pass, preempt
from graphparity_modes.inprocess.row import Row
from graphparity_modes.serve.scheduler import Seat
from graphparity_modes.serve.story import Narrator


def run_together(
    llm: Any, prompts: Sequence[Any], sampling: Sequence[Any], arrivals: Sequence[int]
) -> list[Any]:
    """Each request's output. `generate` sends requests singly to an engine that is already stepping."""
    if not hasattr(llm, "enqueue"):
        return list(llm.generate(prompts, sampling, use_tqdm=False))
    coming = sorted(range(len(prompts)), key=arrivals.__getitem__)
    outputs: dict[int, Any] = {}
    places: dict[str, int] = {}

    def admit(until: int) -> None:
        due = [coming.pop(0) for place in list(coming) if arrivals[place] <= until]
        names = (
            llm.enqueue([prompts[at] for at in due], [sampling[at] for at in due], use_tqdm=False)
            if due
            else []
        )
        places.update(zip(map(_outer, names), due, strict=True))

    while coming:
        llm.sleep(level=0)
        admit(tick := arrivals[coming[0]])
        llm.wake_up(tags=["scheduling"])
        while llm.llm_engine.has_unfinished_requests():
            outputs |= {places[each.request_id]: each for each in llm.llm_engine.step() if each.finished}
            admit(tick := tick + 1)
            heartbeat()
    return [outputs[place] for place in range(len(prompts))]


def with_paths(
    asks: Sequence[Ask],
    answers: Mapping[str, Completion],
    journal: Sequence[Mapping[str, Any]],
    narrator: Narrator,
    first_tick: int,
) -> list[Completion]:
    """`answers` are in the order of `asks`, by request id."""
    seats = {
        name: Seat(Row(0, Request(ask.prompt, ask.steps), slot=0))
        for name, ask in zip(answers, asks, strict=True)
    }
    paths: dict[Seat, list[Path]] = {seat: [] for seat in seats.values()}
    for tick, entry in enumerate(journal, first_tick):
        for name in (name for name in map(_outer, entry["preempted"]) if name in seats):
            preempt(seats[name])
        spans = {
            seats[_outer(name)]: range(*span)
            for name, span in entry["spans"].items()
            if _outer(name) in seats
        }
        for seat, span in spans.items():
            if seat.decoding:  # it starts further on by the proposals that its last pass accepted
                _emit(seat, paths[seat], span.start + 1 - len(seat.row.tokens))
            elif not (seat.chunks or seat.preempted) and any(each.decoding for each in spans):
                seat.events.append(Event.LATE_ARRIVAL)
        for seat, path in follow_pass(narrator, spans, tick).items():
            _emit(seat, paths[seat], 1, path)
    for seat, own in paths.items():
        _emit(seat, own, seat.row.request.steps - len(own))
    return [replace(answer, paths=paths[seats[name]]) for name, answer in answers.items()]


def _emit(seat: Seat, paths: list[Path], count: int, path: Path | None = None) -> None:
    if count > 0 and (path or paths):
        paths += [path or replace(paths[-1], events=())] * count
        seat.row.generated += [0] * count  # only their number matters


def _outer(name: str) -> str:
    """The scheduler knows a request by the caller's id and a random ending."""
    return name.partition("-")[0]
