"""A check that stops at the first batch with a finding: an audit asks only whether there is one."""

from collections.abc import Sequence
from dataclasses import replace

from graphparity import registry
from graphparity.baseline import Baseline, Baselines
from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity.flow import judge, not_run, run_candidate
from graphparity.mode import Mode, Stage
from graphparity.result import Check, Finding
from graphparity.rule.compare import compare
from graphparity.runner import RunSpec
from graphparity.trace import Trace
from graphparity.workers.worker import Progress, open_runner


def check_until_caught(case: Case, mode: Mode, baselines: Baselines, progress: Progress) -> Check:
    try:
        baseline = baselines.get(case, mode, progress)
        if mode.at(Stage.LAUNCH) or mode.runner != registry.MODEL_RUNNER:
            return run_candidate(case, mode, baseline, progress)
        return _batch_by_batch(case, mode, baseline, progress)
    except CouldNotRun as failure:
        return not_run(case, mode, failure)


def _batch_by_batch(case: Case, mode: Mode, baseline: Baseline, progress: Progress) -> Check:
    """Limits only narrow as steps are added, so the whole run would have the same finding."""
    workload = baseline.workload
    with open_runner(RunSpec(case, mode), "the candidate", progress, registry.PAUSING_RUNNER) as runner:
        facts = runner.ask("describe")
        runner.ask("start", workload, baseline.reference.guide())
        for _ in workload.batches[:-1]:
            trace = runner.ask("advance")
            if _settled(compare(workload, baseline.reference, trace, baseline.tolerance).findings, trace):
                check = judge(case, mode, baseline, trace, facts)
                return replace(check, findings=_settled(check.findings, trace))
        return judge(case, mode, baseline, runner.ask("finish"), facts)


def _settled(findings: Sequence[Finding], so_far: Trace) -> tuple[Finding, ...]:
    """The rms is of the whole run, and requests that have not run yet are not missing."""
    return tuple(f for f in findings if f.kind != "drift" and (f.request or 0) < so_far.request_count)
