"""Locates a fault in the model: by each module on its own input, or else by where the sides first part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Finding
from graphparity.base.workload import Workload
from graphparity.checks.greedy import finds_fault
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun
from graphparity.explain.departure import (
    Observation,
    Point,
    departures,
    first_to_leave,
    same_fault,
    was_fed_wrongly,
)
from graphparity.explain.explanation import Departure
from graphparity.explain.rerunner import Rerunner
from graphparity.flow.modules import run_modules
from graphparity.flow.side import RunnerFactory, following, run_side
from graphparity.judges.modules import finding_of, why_not_modules
from graphparity.judges.pairs import align
from graphparity.mode import Mode, Stage
from graphparity.runner import Runner, RunSpec
from graphparity.stats.constants import PRECISIONS
from graphparity.trace import Trace
from graphparity.workers.worker import worker_for

_observing_runner: Callable[[str | None, bool, RunSpec], Runner] = registry.OBSERVING_RUNNER
_port_layers: Callable[[RunSpec, list[int]], tuple[Departure, ...]] = registry.PORT_LAYERS
_partly_compiled_runner: Callable[[Sequence[str], RunSpec], Runner] = registry.PARTLY_COMPILED_RUNNER


@dataclass(frozen=True)
class Location:
    place: str
    module: str | None = None
    layers: tuple[Departure, ...] = ()


def locate(rerunner: Rerunner, workload: Workload, mode: Mode) -> Location:
    if (engine := engine_of(mode)) and engine.is_port:
        return _in_port(rerunner, workload, mode)
    if any(side.at(Stage.ENGINE) or side.at(Stage.LAUNCH) for side in (mode, rerunner.case.reference)):
        return _unknown("the model runs in other processes, where it cannot be watched")
    try:
        search = _Search(rerunner, workload, mode)
        if wrong := _wrong_module(rerunner, workload, mode):
            return Location(wrong.message, wrong.module, search.chart())
        return search.run()
    except CouldNotRun as failure:
        rerunner.require_time()
        return _unknown(failure.reason)


def _in_port(rerunner: Rerunner, workload: Workload, mode: Mode) -> Location:
    try:
        guide = rerunner.baseline(workload).reference.guide()
        number = max(range(len(workload.requests)), key=lambda at: workload.requests[at].positions)
        tokens = [*workload.requests[number].prompt, *guide.tokens_of(number)[:-1]]
        with worker_for(rerunner.case, "the port's layers", rerunner.progress, mode) as worker:
            layers = worker.call(_port_layers, RunSpec(rerunner.case, mode), tokens)
    except CouldNotRun as failure:
        rerunner.require_time()
        return _unknown(failure.reason)
    if first := next((each for each in layers if each.error > each.limit), None):
        sizes = f"relative error {first.error:.2g}, noise {first.noise:.2g}"
        return Location(
            f"the output of {first.name} is the first to leave the noise ({sizes})", first.name, layers
        )
    return _unknown("every layer's output stays within the noise; look at the last norm and the head", layers)


def _wrong_module(rerunner: Rerunner, workload: Workload, mode: Mode) -> Finding | None:
    """The worst of the modules that the mode's model-stage parts, run alone, make wrong."""
    if why_not_modules(rerunner.case, mode):
        return None
    try:
        report = run_modules(rerunner.case, mode, rerunner.baseline(workload).reference, rerunner.progress)
    except CouldNotRun:
        rerunner.require_time()
        return None
    return finding_of(report.wrong[0]) if report.wrong else None


def _unknown(why: str, layers: tuple[Departure, ...] = ()) -> Location:
    return Location(f"could not localise: {why}", layers=layers)


class _Search:
    def __init__(self, rerunner: Rerunner, workload: Workload, mode: Mode) -> None:
        self._rerunner, self._workload, self._mode = rerunner, workload, mode
        baseline = rerunner.baseline(workload)
        self._reference, self._candidate = baseline.reference, RunSpec(rerunner.case, mode)
        self._fails = finds_fault(baseline)
        self._layers: tuple[str, ...] = ()

    def run(self) -> Location:
        plain = self._run(self._candidate)
        found = self._watch(None, plain)
        if found is None:
            return self._partly_eager() if self._mode.at(Stage.STEP) else _unknown("watching hides the fault")
        chart = self._by_layer(found)
        if (point := first_to_leave(found)) is None:
            left = any(departure.error > departure.limit for departure in found.values())
            why = "the error grows too gradually" if left else "every module's output stays within the noise"
            return _unknown(why, chart)
        if point.what == "output" and was_fed_wrongly(point.module, found):
            return _unknown(
                f"what {point.module} is given is already wrong, so the fault is in its caller", chart
            )
        module, place = point.module, _in_words(point, found)
        inside = self._watch(module, plain) if module in self._layers else None
        if inside and (inner := first_to_leave(inside)):
            module, place = inner.module, _in_words(inner, inside)
            if inner.what == "output" and was_fed_wrongly(module, inside):
                module = module.rpartition(".")[0]
                place = f"what {module} hands to {inner.module} is the first to leave the noise"
        return Location(place, module, chart)

    def chart(self) -> tuple[Departure, ...]:
        """Each layer's error, if the fault shows in the logits and can be watched."""
        try:
            plain = self._run(self._candidate)
            return self._by_layer(self._watch(None, plain) or {}) if self._fails(plain) else ()
        except CouldNotRun:
            self._rerunner.require_time()
            return ()

    def _by_layer(self, found: dict[Point, Departure]) -> tuple[Departure, ...]:
        return tuple(d for p, d in found.items() if p.what == "output" and p.module in self._layers)

    def _watch(self, layer: str | None, plain: Trace) -> dict[Point, Departure] | None:
        """Each point's error, among the layers or inside `layer`. None if recording changes the fault."""
        case = self._rerunner.case
        trusted = RunSpec(case, case.reference, role="reference")
        reference = self._observe(trusted, layer)
        self._layers = reference.layers
        try:
            candidate = self._observe(self._candidate, layer)
        except CouldNotRun:
            self._rerunner.require_time()
            return None
        if candidate.layers != reference.layers:
            raise CouldNotRun("the two sides do not have the same layers")
        pairs = align(self._reference.trace, candidate)
        if not self._fails(candidate) or not same_fault(reference, plain, candidate, pairs):
            return None
        nudged = self._observe(trusted, layer, nudge=True)
        compared = np.bincount(pairs.requests, minlength=len(self._workload.requests))
        ends = compared + np.array([len(request.prompt) - 1 for request in self._workload.requests])
        precision = PRECISIONS[self._reference.facts.precision or case.dtype]
        return departures(
            reference, nudged, candidate, ends, 2.0**-precision.fraction_bits, precision.worst_multiple
        )

    def _partly_eager(self) -> Location:
        """Bisect the layers, compiling one half at a time, for as long as exactly one half fails."""
        suspects = self._layers
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            failing = [
                half
                for half in halves
                if self._fails(self._run(self._candidate, partial(_partly_compiled_runner, half)))
            ]
            if len(failing) != 1:
                found = "both halves fail" if failing else "neither half fails"
                return _unknown(f"watching hides the fault, and with half the layers run eagerly, {found}")
            (suspects,) = failing
        if len(self._layers) < 2:
            return _unknown("watching hides the fault")
        return Location(
            f"watching hides the fault; it shows when {suspects[0]} alone is compiled", suspects[0]
        )

    def _observe(self, spec: RunSpec, layer: str | None, nudge: bool = False) -> Observation:
        trace = self._run(spec, partial(_observing_runner, layer, nudge))
        assert isinstance(trace, Observation)
        return trace

    def _run(self, spec: RunSpec, factory: RunnerFactory | None = None) -> Trace:
        spec = replace(spec, case=self._rerunner.case)  # its timeout shrinks with the budget
        return run_side(spec, following(self._reference), self._rerunner.progress, factory).trace


def _in_words(point: Point, found: dict[Point, Departure]) -> str:
    departure = found[point]
    return (
        f"the {point.what} of {point.module} is the first to leave the noise "
        f"(relative error {departure.error:.2g}, noise {departure.noise:.2g})"
    )
