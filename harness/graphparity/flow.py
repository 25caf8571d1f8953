"""The one flow: Case → Workload → Runner → Trace → Comparator → Result."""

import time
from dataclasses import replace

import numpy as np

from graphparity import __version__, registry
from graphparity.baseline import Baseline, Baselines
from graphparity.case import FULL_PRECISION, Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.mode import Mode
from graphparity.pairing import family_of, require_one_vocabulary, require_tolerance, spelling_of
from graphparity.rerun import rerun_command
from graphparity.result import Check, Result, Verdict
from graphparity.rule.compare import compare
from graphparity.rule.evidence import Contrast, contrast, reference_doubts, weigh_evidence
from graphparity.rule.tolerance import Measured
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Trace
from graphparity.workers.worker import Progress, open_runner, silent, worker_for
from graphparity.workloads.coverage import measure_coverage
from graphparity.workloads.workload import Batch, Workload

TWIN = f"the {FULL_PRECISION} twin"
# The twin's weights, and as much again for its cache, its activations and its oracle's layer.
_TWIN_BYTES_PER_WEIGHT = 8


def run_case(case: Case, progress: Progress = silent, baselines: Baselines | None = None) -> Result:
    baselines = baselines or Baselines()
    refusals = [preflight(case, mode) for mode in case.modes]  # a typo costs no finished check
    checks: list[Check] = []
    for mode, refusal in zip(case.modes, refusals, strict=True):
        check = not_run(case, mode, refusal) if refusal else run_check(case, mode, baselines, progress)
        checks += _with_twin(check, case, mode, baselines, progress)
    return Result(tuple(checks))


def run_check(case: Case, mode: Mode, baselines: Baselines, progress: Progress) -> Check:
    started = time.monotonic()
    try:
        check = run_candidate(case, mode, baselines.get(case, mode, progress), progress)
    except CouldNotRun as failure:
        check = not_run(case, mode, failure)
    return replace(check, seconds=round(time.monotonic() - started, 2))


def run_candidate(case: Case, mode: Mode, baseline: Baseline, progress: Progress) -> Check:
    try:
        with open_runner(RunSpec(case, mode), f"the candidate ({mode})", progress) as runner:
            facts: Facts = runner.ask("describe")
            if facts.engine != baseline.facts.engine or engine_of(mode):
                require_tolerance(case, baseline.facts.engine, facts.engine)
                require_one_vocabulary(baseline.facts, facts, (baseline.spelling, spelling_of(runner)))
            trace: Trace = runner.ask("run", baseline.workload, baseline.reference.guide())
    except CouldNotRun as failure:
        workload = baseline.workload
        return replace(not_run(case, mode, failure), workload=workload, workload_digest=workload.digest)
    return judge(case, mode, baseline, trace, facts)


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
        provenance={"graphparity": __version__, **facts.provenance},
        workload=workload,
        workload_digest=workload.digest,
    )
    if (pairs := comparison.pairs) is not None:
        evidence = weigh_evidence(mode, trace, pairs.candidate_rows)
        doubts = evidence.doubts + reference_doubts(case.reference, baseline.reference, pairs.reference_rows)
        compared = np.bincount(pairs.requests, minlength=len(workload.requests)).tolist()
        coverage = measure_coverage(_as_run(workload, mode, facts), compared, mode.traits, baseline.facts)
        check = replace(check, reasons=check.reasons + doubts, evidence=evidence.by_part, coverage=coverage)
        shown = _engine_contrast(mode, baseline, trace, facts)
        lack = () if check.findings or check.reasons else shown.doubts  # offer a waiver only if it helps
        check = replace(check, reasons=check.reasons + lack, notes=check.notes + shown.notes)
    if "dtype" in facts.provenance and engine_of(mode):
        check = replace(check, dtype=facts.provenance["dtype"])
    if check.findings:  # a mismatch needs no evidence
        return replace(check, verdict=Verdict.MISMATCH)
    return check if check.reasons else replace(check, verdict=Verdict.PASS)


def _engine_contrast(mode: Mode, baseline: Baseline, trace: Trace, facts: Facts) -> Contrast:
    if not (engine := engine_of(mode)):
        return Contrast()
    # An in-process reference lists no features: its paths are its evidence.
    shares_nothing = facts.engine != baseline.facts.engine or (
        facts.engine == registry.IN_PROCESS_ENGINE and not baseline.reference.features
    )
    return contrast(
        None if shares_nothing else baseline.reference.features,
        trace.features,
        engine.waive_evidence,
        f"if you know that it did, add waive_evidence=True to {engine.name}(...)",
    )


def _as_run(workload: Workload, mode: Mode, facts: Facts) -> Workload:
    """An engine reloads no weights, and may split a batch. Coverage must claim neither."""
    if not engine_of(mode):
        return workload
    size = facts.largest_batch or len(workload.requests)
    return Workload(
        tuple(
            Batch(batch.requests[first : first + size])
            for batch in workload.batches
            for first in range(0, len(batch.requests), size)
        )
    )


def preflight(case: Case, mode: Mode) -> Unavailable | None:
    """Raise the usage errors that only a worker can see, before any weights load."""
    require_tolerance(case, family_of(case.reference), family_of(mode))
    return preflight_side(RunSpec(case, mode)) or preflight_side(RunSpec(case, case.reference))


def preflight_side(spec: RunSpec) -> Unavailable | None:
    with worker_for(spec, "the preflight") as worker:
        try:
            worker.call(registry.PREFLIGHT, spec)
        except Unavailable as lack:
            return lack
        except CouldNotRun:
            pass  # the run itself meets the same failure, and says which side it was on
    return None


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


def _short_names(reference: Mode, candidate: Mode) -> tuple[str, str]:
    ours, theirs = ("+".join(p.name for p in mode.parts) or registry.PLAIN for mode in (reference, candidate))
    return (ours, theirs) if ours != theirs else ("the reference", "the candidate")


def _with_twin(check: Check, case: Case, mode: Mode, baselines: Baselines, progress: Progress) -> list[Check]:
    """In float32, a fault in logic stands far above noise. A twin that cannot run is a gap in coverage."""
    if case.dtype == FULL_PRECISION or not check.tally.steps:
        return [check]
    facts = baselines.get(case, mode, progress).facts
    if not case.twin:
        obstacle = "it was turned off"
    elif any(engine and not engine.follows_dtype for engine in map(engine_of, (mode, case.reference))):
        obstacle = "the engine's own options set its dtype"
    elif facts.free_memory is not None and facts.free_memory < _TWIN_BYTES_PER_WEIGHT * facts.weight_count:
        obstacle = f"it would not fit in the {facts.free_memory / 2**30:.1f} GiB that are free"
    else:
        wide = replace(case, dtype=FULL_PRECISION)
        twin = run_check(wide, mode, baselines, lambda message: progress(f"{TWIN}, {message}"))
        if twin.verdict is not Verdict.UNVERIFIED:
            coverage = replace(check.coverage, reached=(*check.coverage.reached, TWIN))
            note = _twin_note(check, twin)
            return [
                replace(check, coverage=coverage, notes=check.notes + note),
                replace(twin, twin_of=case.dtype),
            ]
        obstacle = f"it could not run: {twin.reasons[0]}"
    coverage = replace(check.coverage, missed=(f"{TWIN} ({obstacle})", *check.coverage.missed))
    return [replace(check, coverage=coverage)]


def _twin_note(check: Check, twin: Check) -> tuple[str, ...]:
    if check.findings and twin.findings:
        return (f"both this run and {TWIN} found a fault",)
    if twin.findings:
        return (f"only {TWIN} found a fault: here it hides in {check.dtype}'s noise",)
    return (f"only this run found a fault; {TWIN} passes",) if check.findings else ()
