"""Runs one side alone, whole, decoding and cold, and judges each other arrangement of it against that."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, cast

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.check import Check, Coverage, Verdict
from graphparity.base.engine import engine_of
from graphparity.base.errors import CouldNotRun, UsageError, unknown
from graphparity.base.mode import Mode
from graphparity.base.part import Stage
from graphparity.base.rerun import command_line
from graphparity.base.result import Result
from graphparity.base.runner import Facts, Runner, RunSpec
from graphparity.base.trace import Trace
from graphparity.base.workload import Workload
from graphparity.flow.api import read_case
from graphparity.flow.baseline import LiveBaseline, without_chats
from graphparity.flow.judge import blank_check, judge
from graphparity.flow.preflight import preflight
from graphparity.flow.side import RunnerFactory, Side, run_side
from graphparity.flow.twin import wants_twin, with_twin
from graphparity.invariance.first_op import OpTrace, first_op
from graphparity.invariance.noise import OwnNoise
from graphparity.invariance.relations import RELATIONS, Arranged, Relation, alone, one_at_a_time
from graphparity.invariance.sides import baseline_mode, batched_workload, refusal_of, related_mode
from graphparity.rule.align import align
from graphparity.rule.tolerance import Tolerance, fixed_tolerance
from graphparity.workers.worker import Progress, silent
from graphparity.workloads.build import Encode

_NOT_HERE = ("reference", "golden_answers", "update_weights", "modules")
_UNSEEN = "a fault that both runs share (`graphparity check`)"
_NO_PREFIX = "cold or warm prefix (the decoder keeps its own cache)"
_UNMEASURED = "the runs differ, and no harmless change showed its rounding; give --atol or --exact"
_op_watcher: Callable[[tuple[int, ...], int, RunSpec], Runner] = registry.OP_WATCHING_RUNNER


def check_invariance(
    model: str | os.PathLike[str],
    mode: str | Mode = registry.PLAIN,
    *,
    relations: Sequence[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """One check for each relation, by default each that the mode has. `options` are those of `check`."""
    for name in (name for name in _NOT_HERE if options.get(name)):
        raise UsageError(f"invariance compares one side with itself; remove {name.replace('_', '-')}")
    if isinstance(relations, str) or (relations is not None and not relations):
        raise UsageError(f"relations must list one or more of {', '.join(RELATIONS)}")
    for name in set(relations or ()) - RELATIONS.keys():
        raise unknown("relation", name, RELATIONS)
    case = read_case(model, modes=[], **options | {"reference": mode})
    refusals = {} if relations else {key: refusal_of(case.reference, each) for key, each in RELATIONS.items()}
    unseen = (*(f"{RELATIONS[key].name} ({why})" for key, why in refusals.items() if why), _UNSEEN)
    run_in, checks = cache(lambda dtype: _Run(replace(case, dtype=dtype), unseen, progress)), []
    for relation in (
        RELATIONS[key] for key in dict.fromkeys(relations or RELATIONS) if not refusals.get(key)
    ):
        if not relations and relation.prefix_cache and run_in(case.dtype).shares_no_prefix:
            continue
        check = run_in(case.dtype).check(relation)
        if check.tally.steps and wants_twin(case):
            facts = run_in(case.dtype).baseline.reference.facts
            twin = partial(lambda each, wide, _: run_in(wide.dtype).check(each), relation)
            checks += with_twin(check, facts, twin, progress)
        else:
            checks.append(check)
    return Result(tuple(checks))


@dataclass(frozen=True)
class _Renamed:
    """The baseline, as one relation calls it."""

    baseline: LiveBaseline
    name: str
    own: Tolerance | None  # where the baseline's would need an oracle

    @property
    def reference(self) -> Side:
        return replace(self.baseline.reference, name=self.name)

    @property
    def tolerance(self) -> Tolerance:
        return self.own or self.baseline.tolerance

    def following(self, candidate: Trace) -> Tolerance:
        return self.own or self.baseline.following(candidate)


class _Run:
    def __init__(self, case: Case, unseen: tuple[str, ...], progress: Progress) -> None:
        self._unseen = unseen
        self._case, self._mode, self._progress = case, case.reference, progress
        self._asked = cache(partial(preflight, case, self._mode))
        self.baseline = LiveBaseline(replace(case, reference=baseline_mode(self._mode)), self._plan, progress)

    @property
    def shares_no_prefix(self) -> bool:
        try:
            self._asked()
            return self.baseline.reference.facts.own_cache
        except CouldNotRun:
            return False

    def _plan(self, facts: Facts, encode: Encode) -> tuple[Workload, None]:
        self._batched = batched_workload(without_chats(self._case), facts, encode)
        return one_at_a_time(self._batched), None

    def check(self, relation: Relation) -> Check:
        started, sides = time.monotonic(), ["--mode", str(self._mode), "--relation", relation.key]
        rerun = command_line("invariance", self._case, sides)
        check = replace(blank_check(self._case, self._mode), relation=relation.name, rerun=rerun)
        try:
            self._asked()
            check = self._judged(check, relation)
        except CouldNotRun as failure:
            check = check.not_run(failure)
        return replace(check, seconds=round(time.monotonic() - started, 2))

    def _judged(self, blank: Check, relation: Relation) -> Check:
        reference = self.baseline.reference
        try:
            mode = related_mode(self._mode, relation, self._batched)
        except UsageError as refusal:
            raise CouldNotRun(f"this relation needs a scheduler: {refusal}") from None
        arranged = relation.arrange(self._batched, reference.guide())
        side = self._side(mode, arranged)
        trace = arranged.restore(side.trace)
        if (
            engine_of(mode) and not relation.decodes
        ):  # it had nothing to draft or replay; the baseline shows that
            trace = replace(trace, doubts=())
        side = replace(side, name=relation.sides[1], workload=reference.workload, trace=trace, waiver=None)
        own = self._own_noise(relation)
        check = judge(blank, _Renamed(self.baseline, relation.sides[0], own), side)
        if own and check.findings and self._noise.may_be_rounding(relation, trace):
            check = replace(check, findings=(), reasons=(*check.reasons, _UNMEASURED))
        pairs = align(reference.trace, trace)
        seen = sum(
            relation.shows(trace.paths[theirs], step) and not relation.shows(reference.trace.paths[ours], 0)
            for ours, theirs, step in zip(
                pairs.reference_rows, pairs.candidate_rows, pairs.steps, strict=True
            )
        )
        reasons = check.reasons + (relation.fix,) * (not seen)
        check = replace(
            check,
            verdict=Verdict.of(check.findings, reasons),
            reasons=reasons,
            evidence={relation.name: {"steps": int(seen)}, **check.evidence},
            coverage=Coverage(unseen=(_NO_PREFIX,) * reference.facts.own_cache + self._unseen),
        )
        return self._with_first_op(check, relation, mode) if self._case.exact and check.findings else check

    def _own_noise(self, relation: Relation) -> Tolerance | None:
        facts = self.baseline.reference.facts
        lacks_oracle = engine_of(self._mode) and (facts.variants or facts.remote) and not facts.unmeasurable
        return self._noise.of(relation) if lacks_oracle and not fixed_tolerance(self._case) else None

    @cached_property
    def _noise(self) -> OwnNoise:
        reference = self.baseline.reference
        return OwnNoise(
            self._case, reference, lambda each: each.restore(self._side(reference.mode, each).trace)
        )

    def _side(self, mode: Mode, arranged: Arranged, factory: RunnerFactory | None = None) -> Side:
        # At this effort, prompts are scored through a compiler too.
        spec = RunSpec(replace(self._case, effort="thorough"), mode)
        return run_side(
            spec, lambda facts, encode: (arranged.workload, arranged.guide), self._progress, factory
        )

    def _with_first_op(self, check: Check, relation: Relation, mode: Mode) -> Check:
        request, reference = check.findings[0].request or 0, self.baseline.reference
        if mode.at(Stage.ENGINE) or mode.at(Stage.LAUNCH):
            return replace(
                check, notes=(*check.notes, "its ops run in other processes, so none can be named")
            )
        numbers = next(numbers for numbers, _ in self._batched.numbered() if request in numbers)
        prompt, guide = self._batched.requests[request].prompt, reference.guide()
        watcher = partial(_op_watcher, (*prompt, *guide.tokens_of(request)), len(prompt))
        own, others = [request], numbers if relation.arrange is Arranged else [request]
        runs = (
            (reference.mode, alone(self._batched.only(own), guide.only(own))),
            (mode, relation.arrange(self._batched.only(others), guide.only(others))),
        )
        try:
            ours, theirs = (cast(OpTrace, self._side(_eager(m), each, watcher).trace) for m, each in runs)
        except CouldNotRun as failure:
            return replace(check, notes=(*check.notes, f"no op could be named: {failure.reason}"))
        if found := first_op(ours, theirs, request, relation.sides):
            return replace(check, findings=(found, *check.findings))
        return replace(check, notes=(*check.notes, f"run as {_eager(mode).short_name} alone, no op differs"))


def _eager(mode: Mode) -> Mode:
    return Mode((*mode.at(Stage.MODEL), *mode.at(Stage.SCHEDULE)))
