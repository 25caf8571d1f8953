"""Runs checks: Case → Workload → Runner → Trace → Comparator → Result."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from graphparity.base.case import Case
from graphparity.base.check import Check
from graphparity.base.errors import CouldNotRun, first_line
from graphparity.base.mode import Mode
from graphparity.base.result import Result
from graphparity.base.runner import Facts, RunSpec
from graphparity.flow.baseline import Baseline, LiveBaseline, live_baselines
from graphparity.flow.judge import blank_check, finds_fault, judge
from graphparity.flow.memo import Memo
from graphparity.flow.modules import with_modules
from graphparity.flow.preflight import preflight, require_comparable
from graphparity.flow.sampled import run_sampled
from graphparity.flow.side import Plan, following, run_side
from graphparity.flow.twin import wants_twin, with_twin
from graphparity.workers.concurrency import side_by_side, sides_at_once
from graphparity.workers.worker import Progress, silent

T = TypeVar("T")


def run_check(
    case: Case,
    mode: Mode,
    baseline: Baseline,
    progress: Progress,
    fail_fast: bool = False,
    amend: Callable[[Plan], Plan] | None = None,
) -> Check:
    """Check one mode against a live or stored baseline. With `fail_fast` it may stop at a finding."""
    started, check = time.monotonic(), blank_check(case, mode)
    try:
        reference = baseline.reference
        check = replace(check, workload=reference.workload, workload_digest=reference.workload.digest)
        spec = RunSpec(case, mode, role="reference" if mode == case.reference else "candidate")
        if fail_fast:
            spec = replace(spec, until=finds_fault(baseline))
        plan = following(reference, admit=partial(require_comparable, spec, reference.facts))
        candidate = run_side(spec, amend(plan) if amend else plan, progress)
        check = judge(check, baseline, candidate)
        if spec.role == "candidate" and check.tally.steps and not (fail_fast and check.findings):
            check = with_modules(check, case, reference, candidate, progress)
    except CouldNotRun as failure:
        check = check.not_run(failure)
    return replace(check, seconds=round(time.monotonic() - started, 2))


def run_case(
    case: Case,
    progress: Progress = silent,
    memo: Memo | None = None,
    plan: Plan | None = None,
    errors: dict[str, Exception] | None = None,
) -> Result:
    """Every mode of a case against a live baseline, each followed by its twin.

    `plan` replaces the workload that would be built. With `errors`, an exception ends only the check that
    it came from, and is put there under its mode's string.
    """
    run, asked = _CaseRun(memo or Memo(), plan, errors), Memo()
    # Every mode is asked first, so that a typo in the last costs no finished check.
    refusals = [run.guarded(case, mode, partial(preflight, case, mode, asked)) for mode in case.modes]
    runnable = [mode for mode, refusal in zip(case.modes, refusals, strict=True) if not refusal]
    ran = iter(run.together(case, runnable, progress))
    checks: list[Check] = []
    for refusal in refusals:
        check, facts = (refusal, None) if refusal else next(ran)
        if facts and wants_twin(case):
            checks += with_twin(check, facts, run.twin, progress)
        else:
            checks.append(check)
    return Result(tuple(checks))


@dataclass(frozen=True)
class _CaseRun:
    """The arguments of `run_case` that hold for all of its checks."""

    memo: Memo
    plan: Plan | None
    errors: dict[str, Exception] | None

    def together(
        self, case: Case, modes: Sequence[Mode], progress: Progress
    ) -> list[tuple[Check, Facts | None]]:
        """Check the modes: references first, then oracles and candidates, which may run in parallel.

        Each check that compared anything comes with its model's facts.
        """
        if case.sampling and not self.plan:
            sampled = (self.guarded(case, mode, partial(run_sampled, case, mode, progress)) for mode in modes)
            return [(ran, None) if isinstance(ran, Check) else ran for ran in sampled]
        started = time.monotonic()
        if self.plan:
            baselines = [LiveBaseline(case, self.plan, progress)] * len(modes)
        else:
            baselines = live_baselines(case, modes, progress, self.memo)
        distinct = list(dict.fromkeys(baselines))
        references = filter(None, [self._ahead(partial(getattr, each, "reference")) for each in distinct])
        at_once = min((sides_at_once(case, side.facts, side.workload) for side in references), default=1)
        jobs: list[Callable[[], object]] = [
            partial(self._ahead, partial(getattr, each, "tolerance")) for each in distinct
        ]
        for mode, baseline in zip(modes, baselines, strict=True):
            jobs.append(partial(self.guarded, case, mode, partial(run_check, case, mode, baseline, progress)))
        checks = [check for check in side_by_side(jobs, at_once) if isinstance(check, Check)]
        shared = max(0.0, time.monotonic() - started - sum(check.seconds for check in checks))
        timed = (replace(check, seconds=round(check.seconds + shared / len(checks), 2)) for check in checks)
        pairs = zip(timed, baselines, strict=True)
        return [(check, baseline.reference.facts if check.tally.steps else None) for check, baseline in pairs]

    def twin(self, case: Case, progress: Progress) -> Check:
        case = replace(case, modules=None) if case.modules else case  # its logits are sharp enough
        return self.together(case, case.modes, progress)[0][0]

    def guarded(self, case: Case, mode: Mode, step: Callable[[], T]) -> T | Check:
        try:
            return step()
        except CouldNotRun as failure:
            return blank_check(case, mode).not_run(failure)
        except Exception as error:
            if self.errors is None:
                raise
            self.errors[str(mode)] = error
            return blank_check(case, mode).not_run(CouldNotRun(first_line(error)))

    def _ahead(self, step: Callable[[], T]) -> T | None:
        """Run shared work early, ignoring failure: the baseline keeps it, and each check reports it."""
        with suppress(CouldNotRun if self.errors is None else Exception):
            return step()
        return None
