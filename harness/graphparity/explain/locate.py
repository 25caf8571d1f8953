"""Where in the model: first among the layers, then inside the one that is found."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphparity import registry
from graphparity.case import FULL_PRECISION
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
from graphparity.explain.lab import Lab
from graphparity.mode import Mode, Stage
from graphparity.rule.align import align
from graphparity.rule.compare import compare
from graphparity.rule.tolerance import PRECISIONS
from graphparity.runner import RunSpec
from graphparity.trace import Trace
from graphparity.workers.worker import open_runner
from graphparity.workloads.workload import Workload


@dataclass(frozen=True)
class Location:
    place: str
    module: str | None = None
    layers: tuple[Departure, ...] = ()


def locate(lab: Lab, workload: Workload, mode: Mode) -> Location:
    if any(side.at(Stage.ENGINE) or side.at(Stage.LAUNCH) for side in (mode, lab.case.reference)):
        return _unknown("the model runs in other processes, where it cannot be watched")
    try:
        return _Search(lab, workload, mode).run()
    except CouldNotRun as failure:
        lab.progress("")
        return _unknown(failure.reason)


def _unknown(why: str, layers: tuple[Departure, ...] = ()) -> Location:
    return Location(f"could not localise: {why}", layers=layers)


class _Search:
    def __init__(self, lab: Lab, workload: Workload, mode: Mode) -> None:
        self._lab, self._workload, self._mode = lab, workload, mode
        self._baseline = lab.baseline(workload)
        self._layers: tuple[str, ...] = ()

    def run(self) -> Location:
        plain: Trace = self._ask(self._mode, "the candidate", "run")
        found = self._watch(None, plain)
        if found is None:
            return self._partly_eager() if self._mode.at(Stage.STEP) else _unknown("watching hides the fault")
        chart = tuple(d for p, d in found.items() if p.what == "output" and p.module in self._layers)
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

    def _watch(self, layer: str | None, plain: Trace) -> dict[Point, Departure] | None:
        """None if the fault is not the same under observation."""
        case, baseline = self._lab.case, self._baseline
        reference = self._observe(case.reference, "the reference", layer)
        self._layers = reference.layers
        try:
            candidate = self._observe(self._mode, "the candidate", layer)
        except CouldNotRun:
            self._lab.progress("")
            return None
        if candidate.layers != reference.layers:
            raise CouldNotRun("the two sides do not have the same layers")
        pairs = align(baseline.reference, candidate.trace)
        if not self._fails(candidate.trace) or not same_fault(reference.trace, plain, candidate.trace, pairs):
            return None
        nudged = self._observe(case.reference, "the nudged reference", layer, nudge=True)
        compared = np.bincount(pairs.requests, minlength=len(self._workload.requests))
        ends = compared + np.array([len(request.prompt) - 1 for request in self._workload.requests])
        jumps = baseline.facts.variants and case.dtype == FULL_PRECISION
        precision = PRECISIONS["float16" if jumps else case.dtype]
        return departures(
            reference, nudged, candidate, ends, 2.0**-precision.fraction_bits, precision.worst_multiple
        )

    def _partly_eager(self) -> Location:
        """Halve the run of layers that are compiled, for as long as exactly one half fails."""
        suspects = self._layers
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            failing = [
                half
                for half in halves
                if self._fails(self._ask(self._mode, "the candidate", "run_partly", half))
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

    def _observe(self, mode: Mode, name: str, layer: str | None, nudge: bool = False) -> Observation:
        observation: Observation = self._ask(mode, f"{name}, watched", "observe", layer, nudge)
        return observation

    def _ask(self, mode: Mode, name: str, method: str, *arguments: object) -> Any:
        spec = RunSpec(self._lab.case, mode)
        with open_runner(spec, name, self._lab.progress, registry.OBSERVING_RUNNER) as runner:
            return runner.ask(method, self._workload, self._baseline.reference.guide(), *arguments)

    def _fails(self, trace: Trace) -> bool:
        baseline = self._baseline
        return bool(compare(self._workload, baseline.reference, trace, baseline.tolerance).findings)


def _in_words(point: Point, found: dict[Point, Departure]) -> str:
    departure = found[point]
    return (
        f"the {point.what} of {point.module} is the first to leave the noise "
        f"(relative error {departure.error:.2g}, noise {departure.noise:.2g})"
    )
