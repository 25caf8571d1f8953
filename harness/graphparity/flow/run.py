"""Runs checks: Case → Workload → Runner → Trace → Comparator → Result."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from graphparity.base.case import Case
from graphparity.base.check import Check
from graphparity.base.errors import CouldNotRun, first_line
from graphparity.base.mode import Mode
from graphparity.base.part import Stage
from graphparity.base.result import Result
from graphparity.base.runner import Facts, RunSpec
from graphparity.flow.baseline import Baseline, LiveBaseline, live_baselines, opening_baseline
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

_STOPPED = "it was not run, since --fail-fast stopped at a finding"


def run_check(
    case: Case,
    mode: Mode,
    baseline: Baseline,
    progress: Progress,
    fail_fast: bool = False,
    amend: Callable[[Plan], Plan] | None = None,
    twin: bool = False,
) -> Check:
    """Check one mode against a live or stored baseline. With `fail_fast` it may stop at a finding."""
    started, check = time.monotonic(), blank_check(case, mode)
    try:
        reference = baseline.reference
        check = replace(check, workload=reference.workload, workload_digest=reference.workload.digest)
        spec = RunSpec(case, mode, role="reference" if mode == case.reference else "candidate", twin=twin)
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
    announce: Callable[[Check], None] = lambda check: None,
) -> Result:
    """Every mode of a case against a live baseline, each followed by its twin.

    `plan` replaces the workload that would be built. With `errors`, an exception ends only the check that
    it came from, and is put there under its mode's string. `announce` gets each check once it is final.
    """
    run, asked = _CaseRun(memo or Memo(), plan, errors), Memo()
    done: dict[str, list[Check]] = {}
    lock = threading.Lock()

    def settle(checks: list[Check]) -> None:
        with lock:
            if checks[0].mode not in done:
                for check in checks:
                    announce(check)
            done[checks[0].mode] = checks

    # Every mode is asked first, so that a typo in the last costs no finished check.
    refusals = [run.guarded(case, mode, partial(preflight, case, mode, asked)) for mode in case.modes]
    for refusal in filter(None, refusals):
        settle([refusal])
    early = (lambda check: None) if wants_twin(case) else (lambda check: settle([check]))
    for modes in _waves(case, [mode for mode in case.modes if str(mode) not in done]):
        if case.fail_fast and any(check.findings for checks in done.values() for check in checks):
            settle([blank_check(case, modes[0]).not_run(CouldNotRun(_STOPPED))])
            continue
        for check, facts in run.together(case, modes, progress, early):
            wanted = wants_twin(case) and not (case.fail_fast and check.findings)
            settle(with_twin(check, facts, run.twin, progress) if facts and wanted else [check])
    return Result(tuple(check for mode in case.modes for check in done[str(mode)]))


def _waves(case: Case, modes: list[Mode]) -> list[list[Mode]]:
    """The modes that run together, the cheap ones first. A twin must not wait for a compiler."""
    cheap, costly = ([mode for mode in modes if _is_costly(mode) == wanted] for wanted in (False, True))
    if case.fail_fast:
        return [[mode] for mode in cheap + costly]
    return list(filter(None, [cheap, costly] if wants_twin(case) else [cheap + costly]))


def _is_costly(mode: Mode) -> bool:
    return bool(mode.at(Stage.STEP) or mode.at(Stage.ENGINE))


@dataclass(frozen=True)
class _CaseRun:
    """The arguments of `run_case` that hold for all of its checks."""

    memo: Memo
    plan: Plan | None
    errors: dict[str, Exception] | None

    def together(
        self,
        case: Case,
        modes: Sequence[Mode],
        progress: Progress,
        early: Callable[[Check], None] = lambda check: None,
        twin: bool = False,
    ) -> list[tuple[Check, Facts | None]]:
        """Check the modes: references first, then oracles and candidates, which may run in parallel.

        `early` gets each check as it ends. One that compared anything is returned with its model's facts.
        """

        def checked(mode: Mode, step: Callable[[], tuple[Check, Facts | None]]) -> tuple[Check, Facts | None]:
            ran = self.guarded(case, mode, step)
            early(ran if isinstance(ran, Check) else ran[0])
            return (ran, None) if isinstance(ran, Check) else ran

        def against(mode: Mode, baseline: Baseline) -> tuple[Check, Facts | None]:
            check = run_check(case, mode, baseline, progress, case.fail_fast, twin=twin)
            return check, baseline.reference.facts if check.tally.steps else None

        if case.sampling and not self.plan:
            return [checked(mode, partial(run_sampled, case, mode, progress)) for mode in modes]
        if case.fail_fast and (found := self._ahead(partial(self._opening, case, modes[0], progress))):
            return [(found, None)]
        started = time.monotonic()
        if self.plan:
            baselines = [LiveBaseline(case, self.plan, progress)] * len(modes)
        else:
            baselines = live_baselines(case, modes, progress, self.memo)
        distinct = list(dict.fromkeys(baselines))
        references = filter(None, [self._ahead(partial(getattr, each, "reference")) for each in distinct])
        at_once = min((sides_at_once(case, side.facts, side.workload) for side in references), default=1)
        jobs: list[Callable[[], Any]] = [
            *(partial(self._ahead, partial(getattr, each, "tolerance")) for each in distinct),
            *(partial(checked, mode, partial(against, mode, baselines[at])) for at, mode in enumerate(modes)),
        ]
        ran = side_by_side(jobs, at_once)[len(distinct) :]
        shared = max(0.0, time.monotonic() - started - sum(check.seconds for check, _ in ran)) / len(ran)
        return [(replace(check, seconds=round(check.seconds + shared, 2)), facts) for check, facts in ran]

    def twin(self, case: Case, progress: Progress) -> Check:
        case = replace(case, modules=None) if case.modules else case  # its logits are sharp enough
        return self.together(case, case.modes, progress, twin=True)[0][0]

    def _opening(self, case: Case, mode: Mode, progress: Progress) -> Check | None:
        """The built workload's first batches as a check of their own, if that finds a fault."""
        if self.plan or case.prompts is not None or _is_costly(mode):
            return None
        baseline = opening_baseline(case, mode, progress, self.memo)
        check = run_check(replace(case, modules=False), mode, baseline, progress, fail_fast=True)
        whole = blank_check(case, mode)
        notes = (*check.notes, "--fail-fast stopped in the workload's first batches")
        return replace(check, case=whole.case, rerun=whole.rerun, notes=notes) if check.findings else None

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
