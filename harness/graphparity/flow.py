"""The one flow: Case → Workload → Runner → Trace → Comparator → Result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphparity import __version__, registry
from graphparity.baseline import Baseline, Baselines
from graphparity.case import FULL_PRECISION, Case
from graphparity.engine import engine_of
from graphparity.engine_check import as_run, engine_contrast, require_comparable
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.mode import Mode
from graphparity.preflight import preflight_all
from graphparity.rerun import rerun_command
from graphparity.result import Check, Result, Verdict
from graphparity.rule.compare import compare
from graphparity.rule.evidence import reference_doubts, weigh_evidence
from graphparity.rule.tolerance import Measured
from graphparity.runner import Facts, RunSpec
from graphparity.step_table import tabulate
from graphparity.trace import Trace
from graphparity.twin import with_twin
from graphparity.workers.lanes import lane_count, side_by_side
from graphparity.workers.worker import Progress, open_runner, silent
from graphparity.workloads.coverage import measure_coverage


def run_case(case: Case, progress: Progress = silent, baselines: Baselines | None = None) -> Result:
    baselines = baselines or Baselines()
    refusals = preflight_all(case, case.modes)  # a typo costs no finished check
    runnable = [mode for mode, refusal in zip(case.modes, refusals, strict=True) if not refusal]
    ran = iter(run_checks(case, runnable, baselines, progress))
    checks: list[Check] = []
    for mode, refusal in zip(case.modes, refusals, strict=True):
        check = not_run(case, mode, refusal) if refusal else next(ran)
        if case.dtype == FULL_PRECISION or not check.tally.steps:
            checks.append(check)
        else:
            run = partial(run_check, mode=mode, baselines=baselines)
            checks += with_twin(check, case, baselines.get(case, mode, progress).facts, mode, run, progress)
    return Result(tuple(checks))


def run_checks(case: Case, modes: Sequence[Mode], baselines: Baselines, progress: Progress) -> list[Check]:
    """The references run first and alone. The oracles and the candidates need only their tokens."""
    started = time.monotonic()
    references = baselines.run_references(case, modes, progress)
    lanes = min((lane_count(case, ran.facts, ran.workload) for _, ran in references), default=1)
    oracles = [partial(baselines.measure, case, mode, progress) for mode, _ in references]
    candidates = [partial(_check, case, mode, baselines, progress) for mode in modes]
    jobs: list[Callable[[], Check | None]] = [*oracles, *candidates]
    checks = [check for check in side_by_side(jobs, lanes) if check is not None]
    shared = max(0.0, time.monotonic() - started - sum(check.seconds for check in checks))
    return [replace(check, seconds=round(check.seconds + shared / len(checks), 2)) for check in checks]


def run_check(case: Case, mode: Mode, baselines: Baselines, progress: Progress) -> Check:
    return run_checks(case, [mode], baselines, progress)[0]


def run_candidate(case: Case, mode: Mode, baseline: Baseline, progress: Progress) -> Check:
    return _run_and_judge(case, mode, baseline, lambda: baseline, progress)


def _check(case: Case, mode: Mode, baselines: Baselines, progress: Progress) -> Check:
    started = time.monotonic()
    try:
        reference = baselines.unmeasured(case, mode, progress)
        check = _run_and_judge(case, mode, reference, partial(baselines.get, case, mode, progress), progress)
    except CouldNotRun as failure:
        check = not_run(case, mode, failure)
    return replace(check, seconds=time.monotonic() - started)


def _run_and_judge(
    case: Case, mode: Mode, reference: Baseline, measured: Callable[[], Baseline], progress: Progress
) -> Check:
    workload = reference.workload
    try:
        with open_runner(RunSpec(case, mode), f"the candidate ({mode})", progress) as runner:
            facts: Facts = runner.ask("describe")
            require_comparable(case, mode, reference, facts, runner)
            trace: Trace = runner.ask("run", workload, reference.reference.guide())
    except CouldNotRun as failure:
        return replace(not_run(case, mode, failure), workload=workload, workload_digest=workload.digest)
    return judge(case, mode, measured(), trace, facts)


def judge(case: Case, mode: Mode, baseline: Baseline, trace: Trace, facts: Facts) -> Check:
    workload, tolerance = baseline.workload, baseline.tolerance
    comparison = compare(workload, baseline.reference, trace, tolerance, _short_names(case.reference, mode))
    check = replace(
        _blank(case, mode),
        findings=comparison.findings + baseline.findings,
        reasons=comparison.doubts,
        notes=trace.notes,
        tally=comparison.tally,
        noise=tolerance.noise if isinstance(tolerance, Measured) else None,
        provenance={"graphparity": __version__, **facts.provenance, **_other_precisions(baseline)},
        workload=workload,
        workload_digest=workload.digest,
    )
    if (pairs := comparison.pairs) is not None and comparison.ratios is not None:
        evidence = weigh_evidence(mode, trace, pairs.candidate_rows)
        doubts = evidence.doubts + reference_doubts(case.reference, baseline.reference, pairs.reference_rows)
        compared = np.bincount(pairs.requests, minlength=len(workload.requests)).tolist()
        coverage = measure_coverage(as_run(workload, mode, facts), compared, mode.traits, baseline.facts)
        check = replace(check, reasons=check.reasons + doubts, evidence=evidence.by_part, coverage=coverage)
        steps = tabulate(baseline.reference, trace, pairs, comparison.ratios, baseline.prompts)
        shown = engine_contrast(mode, baseline, trace, facts)
        lack = () if check.findings or check.reasons else shown.doubts  # offer a waiver only if it helps
        check = replace(check, reasons=check.reasons + lack, notes=check.notes + shown.notes, steps=steps)
    if "dtype" in facts.provenance and engine_of(mode):
        check = replace(check, dtype=facts.provenance["dtype"])
    return replace(check, verdict=Verdict.of(check.findings, check.reasons))


def not_run(case: Case, mode: Mode, failure: CouldNotRun) -> Check:
    unavailable = isinstance(failure, Unavailable)
    return replace(
        _blank(case, mode), reasons=(failure.reason,), output=failure.output, unavailable=unavailable
    )


def _blank(case: Case, mode: Mode) -> Check:
    alone = replace(case, modes=(mode,)) if mode != case.reference else case
    engine = engine_of(mode)
    return Check(
        case.model,
        str(mode),
        case.dtype if engine is None or engine.follows_dtype else "",
        Verdict.UNVERIFIED,
        engine=mode.engine,
        case=alone,
        rerun=rerun_command(alone),
    )


def _other_precisions(baseline: Baseline) -> dict[str, Any]:
    """The switches of the reference and the oracle, on a device that has any."""
    oracle = baseline.tolerance.oracle_provenance if isinstance(baseline.tolerance, Measured) else {}
    sides = {"reference_precision": baseline.facts.provenance, "oracle_precision": oracle}
    return {name: side["precision"] for name, side in sides.items() if "precision" in side}


def _short_names(reference: Mode, candidate: Mode) -> tuple[str, str]:
    ours, theirs = ("+".join(p.name for p in mode.parts) or registry.PLAIN for mode in (reference, candidate))
    return (ours, theirs) if ours != theirs else ("the reference", "the candidate")
