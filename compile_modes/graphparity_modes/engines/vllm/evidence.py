"""What really ran in vLLM's workers, by their journal and counters, against what the user asked for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphparity.base.serving import Event
from graphparity.base.workload import Request
from graphparity.completions import Completion
from graphparity.engine import PROOF
from graphparity.trace import Path
from graphparity.workers.serve import heartbeat
from graphparity_modes.engines.driving import Account, Ask
from graphparity_modes.engines.passes import follow_pass, preempt
from graphparity_modes.engines.vllm.part import Vllm
from graphparity_modes.inprocess.row import Row
from graphparity_modes.serve.narrator import Narrator
from graphparity_modes.serve.scheduler import Seat

_HOOK = 'name a function of its fast path as proof="package.module:function", or add waive_evidence=True'
# The kinds of replay that each of vLLM's graph modes consists of.
_KINDS = {
    "FULL": ["full"],
    "FULL_DECODE_ONLY": ["full"],
    "PIECEWISE": ["piecewise"],
    "FULL_AND_PIECEWISE": ["full", "piecewise"],
}
_BY_NUMBER = {"1": "PIECEWISE", "2": "FULL"}


def run_together(
    llm: Any,
    prompts: Sequence[Any],
    sampling: Sequence[Any],
    arrivals: Sequence[int],
    adapters: Sequence[Any],
) -> list[Any]:
    """Each request's output. `generate` sends requests singly to an engine that is already stepping.

    Where requests arrive apart, a copy of the first leads the batch and is aborted. It must harm no other.
    """

    def send(method: Any, places: Sequence[int]) -> list[Any]:
        lora = {"lora_request": [adapters[at] for at in places]} if any(adapters) else {}
        return list(
            method([prompts[at] for at in places], [sampling[at] for at in places], use_tqdm=False, **lora)
        )

    if not hasattr(llm, "enqueue"):
        return send(llm.generate, range(len(prompts)))
    coming = sorted(range(len(prompts)), key=arrivals.__getitem__)
    outputs: dict[int | None, Any] = {}
    places: dict[str, int] = {}

    def admit(until: int) -> None:
        if due := [coming.pop(0) for place in list(coming) if arrivals[place] <= until]:
            places.update(zip(map(_outer, send(llm.enqueue, due)), due, strict=True))

    while coming:
        llm.sleep(level=0)
        abandoned = send(llm.enqueue, [0]) if any(arrivals) and not places else []
        admit(tick := arrivals[coming[0]])
        llm.wake_up(tags=["scheduling"])
        while llm.llm_engine.has_unfinished_requests():
            outputs |= {places.get(each.request_id): each for each in llm.llm_engine.step() if each.finished}
            if abandoned:
                llm.llm_engine.abort_request([_outer(abandoned.pop())])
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
        name: Seat(Row(0, Request(ask.prompt, ask.steps, inputs=ask.inputs), slot=0))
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


def weigh_counts(
    part: Vllm, reports: Sequence[Mapping[str, Any]], captures_graphs: bool, is_candidate: bool = True
) -> Account:
    """Check that the requested fast paths ran. `captures_graphs` is vLLM's own choice for this platform."""
    first = reports[0]
    compiled = all(report["compiled"] for report in reports)
    account = Account(counts={"compiled": compiled, **first["calls"], "captures": first["captures"]})
    account.features = {
        "compilation": compiled,
        "graph replay": _all_ran(reports, "replays"),
        **{f"{kind} graph replay": _all_ran(reports, f"{kind}_replays") for kind in ("full", "piecewise")},
        "workers": len(reports) > 1 and str(len(reports)),
        "attention": first["attention"] or False,
        "weight offloading": first.get("offloader") or False,
    }
    account.features |= {PROOF + name: _all_ran(reports, name) for name in first["calls"] if ":" in name}
    if is_candidate and part.proof and not _all_ran(reports, part.proof):
        account.doubts.append(
            f"{part.proof} did not run in every worker; name a function that each step calls"
        )
    if part.options.get("enforce_eager"):
        if any(report["compiled"] or report["calls"].get("replays") for report in reports):
            account.doubts.append("vLLM compiled the model or replayed graphs, in spite of enforce_eager")
        if _asks_for_graphs(part) or _asks_to_compile(part):
            account.doubts.append("enforce_eager turned off the fast path that the other keys ask for")
    else:
        account.doubts += _fast_path_doubts(part, reports, compiled, captures_graphs)
    return account


def _fast_path_doubts(
    part: Vllm, reports: Sequence[Mapping[str, Any]], compiled: bool, captures: bool
) -> Iterator[str]:
    device, replayed = reports[0]["device"], _all_ran(reports, "replays")
    asked = _asks_for_graphs(part) or _asks_to_compile(part)
    # A plugin may have a fast path that nothing here can see, and only for that can the user vouch.
    blind = "replays" not in reports[0]["calls"] and not device.startswith("cpu")
    own_path = not asked and bool(part.options.get("additional_config") or part.proof)
    if (blind or own_path) and (part.waive_evidence or part.proof):
        return
    hook = f"; if a plugin has a fast path of its own, {_HOOK}" * (blind or own_path)
    if not device:
        yield f"this plugin's worker names no device, so nothing that it ran can be seen; {_HOOK}"
    elif not replayed and (captures or _asks_for_graphs(part)):
        yield f"vLLM replayed no graph on {device}, so the graph mode was not tested{hook}"
    elif not compiled and (_asks_to_compile(part) or not replayed):
        yield f"vLLM ran its model eagerly; if that is meant, say so with enforce_eager=True{hook}"
    elif (wanted := _name(part.compilation("cudagraph_mode"))) in _KINDS:
        if other := next(
            (mode for report in reports if (mode := report.get("graph_mode") or wanted) != wanted), None
        ):
            yield f"vLLM lowered the graph mode to {other}, so {wanted} was not tested; its log says why"
        elif kind := next(
            (kind for kind in _KINDS[wanted] if not _all_ran(reports, f"{kind}_replays")), None
        ):
            yield f"vLLM replayed no {kind} graph, so {wanted} was not tested; capture larger sizes"


def _all_ran(reports: Sequence[Mapping[str, Any]], counter: str) -> bool:
    return all(report["calls"].get(counter) for report in reports)


def _asks_for_graphs(part: Vllm) -> bool:
    mode = part.compilation("cudagraph_mode")
    return bool(part.compilation("cudagraph_capture_sizes")) if mode is None else _is_on(mode)


def _asks_to_compile(part: Vllm) -> bool:
    return _is_on(part.compilation("mode")) or _is_on(part.compilation("level"))


def _is_on(setting: Any) -> bool:
    return _name(setting) not in ("NONE", "0")


def _name(setting: Any) -> str:
    """vLLM takes a mode as an enum member, a name or a number."""
    name = str(getattr(setting, "name", setting)).upper()
    return _BY_NUMBER.get(name, name)
