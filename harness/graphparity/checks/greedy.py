"""A greedy check: the candidate is fed the reference's tokens, and must give the same numbers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphparity.base.judgement import Judgement
from graphparity.base.words import Progress, silent
from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity.flow.answers import answer_place
from graphparity.flow.baseline import Baseline, LiveBaseline, exactly
from graphparity.flow.coarser import held_to_its_rounding
from graphparity.flow.modules import run_modules
from graphparity.flow.preflight import require_comparable, require_same_prompts
from graphparity.flow.side import Plan, following, run_side
from graphparity.judges.answers import judge_answers
from graphparity.judges.casts import half_casts, without_casting_modules
from graphparity.judges.comparison import has_finding
from graphparity.judges.coverage import judge_coverage
from graphparity.judges.evidence import judge_evidence, judge_scheduler
from graphparity.judges.modules import judge_modules, wants_modules
from graphparity.judges.run import Judge, Run, Side, WrongTurn, judge
from graphparity.judges.tokens import compare_sides, judge_tokens
from graphparity.mode import Mode
from graphparity.results.check import OpenCheck, open_check
from graphparity.runner import RunSpec
from graphparity.stats.modules import ModuleReport
from graphparity.trace import Trace
from graphparity.workloads.build import in_batches

GREEDY: tuple[Judge, ...] = (judge_tokens, judge_modules, judge_evidence, judge_scheduler, judge_coverage)


def run_check(
    case: Case,
    mode: Mode,
    baseline: Baseline,
    progress: Progress,
    fail_fast: bool = False,
    amend: Callable[[Plan], Plan] = lambda plan: plan,
    twin: bool = False,
    judges: Sequence[Judge] = GREEDY,
) -> OpenCheck:
    """Check one mode against a live or stored baseline. With `fail_fast` it may stop at a finding."""
    started, check = time.monotonic(), open_check(case, mode)
    try:
        reference = baseline.reference
        check = replace(check, workload=reference.workload, workload_digest=reference.workload.digest)
        role: Any = "reference" if mode == case.reference else "candidate"
        spec = RunSpec(
            case,
            mode,
            role=role,
            until=finds_fault(baseline) if fail_fast and not mode.precision else None,
            twin=twin,
        )
        plan = following(reference, admit=partial(require_comparable, spec, reference.facts))
        candidate = run_side(spec, amend(plan), progress)
        held = held_to_its_rounding(baseline, spec, candidate, progress)
        if held is not baseline and candidate.trace.stopped_early:  # by limits that do not apply to it
            candidate = run_side(replace(spec, until=None), amend(plan), progress)
        run, casts = compared(case, held, candidate), half_casts(candidate.trace.counts) if twin else {}
        is_decided = fail_fast and run.comparison and run.comparison.findings
        if run.pairs is not None and wants_modules(case, run, bool(casts)) and not is_decided:
            run = replace(run, modules=_modules(case, reference, candidate, casts, progress))
        check = judged(check, run, judges)
        # Against a golden file, today's reference is the candidate.
        if turns := run.candidate.wrong_turns or reference.wrong_turns:
            check += _answers(case, baseline, turns)
    except CouldNotRun as failure:
        check = check.not_run(failure)
    return check + Judgement(seconds=time.monotonic() - started)


def compared(case: Case | None, baseline: Baseline, candidate: Side) -> Run:
    reference, tolerance = baseline.reference, baseline.tolerance
    require_same_prompts(reference.workload, candidate.workload)
    comparison = compare_sides(reference, candidate, tolerance, baseline.following(candidate.trace))
    return Run(case, candidate, reference, tolerance, comparison)


def judged(check: OpenCheck, run: Run, judges: Sequence[Judge] = GREEDY) -> OpenCheck:
    assert run.reference
    workload, reused = run.reference.workload, run.reference.reused
    dtype = run.candidate.dtype_under(run.case) if run.case else check.dtype
    check = replace(
        check, dtype=dtype, workload=workload, workload_digest=workload.digest, reused_baseline=reused
    )
    return check + judge(run, judges)


def finds_fault(baseline: Baseline) -> Callable[[Trace], bool]:
    """A picklable test of whether a trace has a finding. It ignores evidence and coverage."""
    return partial(has_finding, baseline.reference.workload, baseline.reference.trace, baseline.tolerance)


def _modules(
    case: Case, reference: Side, candidate: Side, casts: dict[str, str], progress: Progress
) -> ModuleReport | CouldNotRun:
    try:
        report = run_modules(case, candidate.mode, replace(reference, facts=candidate.facts), progress)
    except CouldNotRun as failure:
        return failure
    report = without_casting_modules(report, casts)
    return report if report.right or report.wrong else CouldNotRun("each of them casts to half precision")


def _answers(case: Case, baseline: Baseline, turns: Sequence[WrongTurn]) -> Judgement:
    """At a tie the reference runs on. The answer's tokens go in its prompt, which any engine can be given."""
    said, unfinished = judge_answers(case, baseline.reference, baseline.tolerance, turns)
    if not unfinished:
        return said
    prompts, answers = zip(*((turn.prompt, turn.answer) for turn in unfinished), strict=True)
    case = replace(case, prompts=prompts, golden_answers=answers)
    further = LiveBaseline(case, exactly(in_batches(list(unfinished.values()), case)), silent)
    try:
        rest = _answers(case, further, further.reference.wrong_turns)
    except CouldNotRun as failure:
        return said + Judgement.not_run(
            CouldNotRun(f"a golden answer could not be followed past a tie: {failure}")
        )
    findings, numbers = list(said.findings), [turn.request for turn in unfinished]
    for finding in rest.findings:
        number = numbers[finding.request or 0]
        findings.append(replace(finding, request=number, place=answer_place(number, finding.step)))
    return replace(said + rest, findings=tuple(sorted(findings, key=lambda finding: finding.request or 0)))
