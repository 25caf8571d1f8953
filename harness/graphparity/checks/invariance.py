"""Runs one side alone, whole, decoding and cold, and judges each other arrangement of it against that."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, cast

from graphparity.base import registry
from graphparity.base.judgement import Code, Judgement, doubting
from graphparity.base.words import Progress, silent
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.checks.api import read_case
from graphparity.checks.greedy import compared, judged
from graphparity.checks.relations import (
    RELATIONS,
    Arranged,
    Relation,
    alone,
    baseline_mode,
    batched_workload,
    in_one_prefill,
    judge_relation,
    one_at_a_time,
    refusal_of,
    related_mode,
)
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, UsageError, unknown
from graphparity.flow.baseline import LiveBaseline, without_chats
from graphparity.flow.measuring import by_samples
from graphparity.flow.preflight import require_runnable
from graphparity.flow.side import RunnerFactory, run_side
from graphparity.flow.twin import wants_twin, with_twin
from graphparity.judges.evidence import judge_evidence
from graphparity.judges.first_op import OpTrace, first_op
from graphparity.judges.run import Run, Side
from graphparity.judges.tokens import judge_tokens
from graphparity.mode import Mode, Stage
from graphparity.results.check import OpenCheck, open_check
from graphparity.results.rerun import command_line
from graphparity.results.result import Result
from graphparity.runner import Facts, Runner, RunSpec
from graphparity.stats.noise import Measured, Tolerance, fixed_tolerance
from graphparity.trace import Trace
from graphparity.workloads.build import Encode

_NOT_HERE = ("reference", "golden_answers", "update_weights", "modules", "adapter", "adapters", "images")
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
    run_in, checks = cache(lambda dtype: _Arrangements(replace(case, dtype=dtype), unseen, progress)), []
    for relation in (
        RELATIONS[key] for key in dict.fromkeys(relations or RELATIONS) if not refusals.get(key)
    ):
        if not relations and relation.prefix_cache and run_in(case.dtype).shares_no_prefix:
            continue
        check = run_in(case.dtype).check(relation)
        if check.compared_steps and wants_twin(case):
            facts = run_in(case.dtype).baseline.reference.facts
            twin = partial(lambda each, wide, _: run_in(wide.dtype).check(each), relation)
            checks += with_twin(check, facts, twin, progress)
        else:
            checks.append(check)
    return Result(tuple(check.close() for check in checks))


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

    def at(self, precision: str, progress: Progress) -> "_Renamed":
        return replace(self, baseline=self.baseline.at(precision, progress))


class OwnNoise:
    """Each step is sent as a prefill of its own: alone, and beside its request's others.

    A fault in decode widens the limit of the other relations, and a fault in batching that of
    prefill-or-decode. So neither can hide from its own relation.
    """

    def __init__(self, case: Case, baseline: Side, run: Callable[[Arranged], Trace]) -> None:
        self._case, self._baseline, self._run = case, baseline, run
        self._prefills = in_one_prefill(baseline.workload, baseline.guide())

    def of(self, relation: Relation) -> Measured:
        if relation.decodes:
            return by_samples(
                self._case, self._baseline, [self._alone], "the baseline against each step as a prefill"
            )
        source = "each step as a prefill, alone against batched"
        return by_samples(self._case, self._baseline, [self._batched], source, around=self._alone)

    def may_be_rounding(self, relation: Relation, trace: Trace) -> bool:
        """Whether nothing was measured, since no number moved, and this run may be rounding alone."""
        if not trace.forced or any(level.worst for level in self.of(relation).noise.levels.values()):
            return False
        try:
            by_samples(self._case, self._baseline, [trace], relation.name)
        except CouldNotRun:
            return False
        return True

    @cached_property
    def _alone(self) -> Trace:
        return self._run(replace(self._prefills, workload=one_at_a_time(self._prefills.workload)))

    @cached_property
    def _batched(self) -> Trace:
        batches = tuple(replace(batch, scored=False) for batch in self._prefills.workload.batches)
        return self._run(replace(self._prefills, workload=Workload(batches)))


class _Arrangements:
    def __init__(self, case: Case, unseen: tuple[str, ...], progress: Progress) -> None:
        self._unseen = unseen
        self._case, self._mode, self._progress = case, case.reference, progress
        self._asked = cache(partial(require_runnable, case, self._mode))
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

    def check(self, relation: Relation) -> OpenCheck:
        started, sides = time.monotonic(), ["--mode", str(self._mode), "--relation", relation.key]
        rerun = command_line("invariance", self._case, sides)
        check = replace(open_check(self._case, self._mode), relation=relation.name, rerun=rerun)
        try:
            self._asked()
            check = self._judged(check, relation)
        except CouldNotRun as failure:
            check = check.not_run(failure)
        return check + Judgement(seconds=time.monotonic() - started)

    def _judged(self, blank: OpenCheck, relation: Relation) -> OpenCheck:
        reference = self.baseline.reference
        try:
            mode = related_mode(self._mode, relation, self._batched)
        except UsageError as refusal:
            raise CouldNotRun(f"this relation needs a scheduler: {refusal}") from None
        arranged = relation.arrange(self._batched, reference.guide())
        side = self._side(mode, arranged)
        trace = arranged.restore(side.trace)
        if engine_of(mode) and not relation.decodes:  # it had nothing to draft or replay
            trace = replace(trace, doubts=())
        side = replace(side, name=relation.sides[1], workload=reference.workload, trace=trace, waiver=None)
        own = self._own_noise(relation)
        run = compared(self._case, _Renamed(self.baseline, relation.sides[0], own), side)

        def tokens(run: Run) -> Judgement:
            said = judge_tokens(run)
            if own and said.findings and self._noise.may_be_rounding(relation, trace):
                return replace(said, findings=()) + Judgement(doubts=doubting(Code.UNUSABLE, _UNMEASURED))
            return said

        check = judged(blank, run, (tokens, partial(judge_relation, relation), judge_evidence))
        check += Judgement(
            unseen=doubting(Code.UNSEEN, *[_NO_PREFIX] * reference.facts.own_cache, *self._unseen)
        )
        if self._case.exact and check.findings:
            return check.headed_by(self._first_op(check.findings[0].request or 0, relation, mode))
        return check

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

    def _first_op(self, request: int, relation: Relation, mode: Mode) -> Judgement:
        reference = self.baseline.reference
        if mode.at(Stage.ENGINE) or mode.at(Stage.LAUNCH):
            return Judgement(notes=("its ops run in other processes, so none can be named",))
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
            return Judgement(notes=(f"no op could be named: {failure.reason}",))
        if found := first_op(ours, theirs, request, relation.sides):
            return Judgement((found,))
        return Judgement(notes=(f"run as {_eager(mode).short_name} alone, no op differs",))


def _eager(mode: Mode) -> Mode:
    return Mode((*mode.at(Stage.MODEL), *mode.at(Stage.SCHEDULE)))
