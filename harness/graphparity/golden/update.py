"""Writes a case's golden file, if it has to change and the case's modes agree with the new one."""

from dataclasses import replace

from graphparity.baseline import run_baseline
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.golden.change import changed_numbers, changed_provenance
from graphparity.golden.check import Once, every_time, replay_reference
from graphparity.golden.file import Damaged, read_golden, write_golden
from graphparity.golden.record import Golden, record
from graphparity.golden.replay import replay
from graphparity.golden.target import OpTarget, Outcome, Report, Target
from graphparity.golden.weights import weigh
from graphparity.mode import Traits
from graphparity.ops.golden import update_op_golden
from graphparity.preflight import preflight
from graphparity.reports.text import plural
from graphparity.result import Check
from graphparity.workers.worker import Progress, silent
from graphparity.workloads.shapes import aim
from graphparity.workloads.workload import Workload


def update_golden(
    target: Target | OpTarget,
    progress: Progress = silent,
    once: Once = every_time,
    *,
    force: bool = False,
    dry_run: bool = False,
) -> Report:
    if isinstance(target, OpTarget):
        return update_op_golden(target, force=force, dry_run=dry_run)
    try:
        report, golden = _propose(target, progress, once, force)
        if golden is not None and not dry_run:
            write_golden(target.path, golden)
    except UsageError as error:
        return Report.not_compared(target, Outcome.INVALID, str(error))
    except CouldNotRun as failure:
        return Report(target, Outcome.UNVERIFIED, (target.not_run(target.case.reference, failure),))
    return report


def _propose(target: Target, progress: Progress, once: Once, force: bool) -> tuple[Report, Golden | None]:
    old, reference = None, None
    changes: list[str] = []
    if target.path.exists():
        try:
            old = read_golden(target.path)
            reference, changes = replay_reference(target, old, progress, once)
        except Damaged as error:
            changes = [str(error)]
    steady = reference is not None and reference.ok
    if old and reference and steady:
        checks = (reference, *(replay(target, old, mode, progress) for mode in target.modes))
        if all(check.ok for check in checks):
            return Report(target, Outcome.UNCHANGED, checks), None
    # Where only the numbers moved, the same workload keeps the diff down to them.
    kept = old.workload if old and reference and reference.tally.steps else None
    new = _measure(target, kept, progress)
    checks = tuple(replay(target, new, mode, progress) for mode in (target.case.reference, *target.modes))
    if old:
        changes += changed_numbers(old, new) + changed_provenance(old, new.provenance)
    else:
        changes.append(f"{plural(len(new.steps), 'step')} of {plural(len(new.workload.requests), 'request')}")
    if not all(check.ok for check in checks):
        checks = tuple(replace(check, rerun=target.update_command) for check in checks)
        if not force:
            return Report(target, Outcome.REFUSED, checks, (_refusal(checks),)), None
        if steady:
            return Report(target, Outcome.UNCHANGED, checks), None
        changes.append("forced, in spite of this:")
    return Report(
        target, Outcome.UPDATED if target.path.exists() else Outcome.CREATED, checks, (*changes,)
    ), new


def _measure(target: Target, workload: Workload | None, progress: Progress) -> Golden:
    case = target.case
    if refusal := preflight(case, case.reference):
        raise refusal
    baseline = run_baseline(case, workload or _all_traits(case), progress)
    return record(target.name, case, baseline, weigh(case, progress))


def _all_traits(case: Case) -> Traits:
    """One file serves every mode, so its workload aims at the edges of them all."""
    return Traits.merged([aim(mode.traits) for mode in case.modes])


def _refusal(checks: tuple[Check, ...]) -> str:
    failing = ", ".join(check.mode for check in checks if not check.ok)
    return f"nothing was written, because {failing} did not pass; mend that, or force the update"
