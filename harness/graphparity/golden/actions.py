"""Checks a golden file, of a model or an op, or updates it if the candidates agree with the new one."""

from dataclasses import replace
from typing import Any

from graphparity.base.check import Check, Verdict
from graphparity.base.errors import UsageError
from graphparity.flow.memo import Memo
from graphparity.golden.changes import with_provenance
from graphparity.golden.file import Damaged
from graphparity.golden.target import G, Outcome, Report, Stale, Target
from graphparity.workers.worker import Progress, silent

_UNSEALED = "no checksum covers all that sets this file's limits, so an edit could have widened them"
_UPGRADED = "it matched under an earlier release's rule, and is upgraded to today's"
_REWRITTEN = "it did not match under an earlier release's rule, and is written anew under today's"
_OUTCOMES = {
    Verdict.PASS: Outcome.MATCHES,
    Verdict.MISMATCH: Outcome.REGRESSED,
    Verdict.UNVERIFIED: Outcome.UNVERIFIED,
}


def check_golden(target: Target[Any], progress: Progress = silent, memo: Memo | None = None) -> Report:
    update = f"`{target.update_command}`"
    if not target.path.exists():
        return Report.not_compared(
            target, Outcome.MISSING, f"there is no golden file; write it with {update}"
        )
    try:
        golden = target.read()
        replayed = list(target.replay(golden, progress, memo or Memo()))
    except Stale as stale:
        return Report.not_compared(target, Outcome.STALE, *stale.args, f"if that is meant, run {update}")
    except Damaged as error:
        return Report.not_compared(target, Outcome.INVALID, f"{error}; restore it, or run {update}")
    except UsageError as error:
        return Report.not_compared(target, Outcome.INVALID, str(error))
    # The file holds the reference's provenance, from which a mode's may rightly differ.
    checks = tuple(
        with_provenance(
            replace(check, rerun=target.check_command, golden=True),
            golden.provenance,
            replayed[0].provenance or check.provenance,
        )
        for check in replayed
    )
    outcome, lines = _OUTCOMES[Verdict.worst(check.verdict for check in checks)], []
    if checks[0].numbers_differ:
        lines.append(f"the reference itself has moved; if that is meant, run {update}")
    if outcome is Outcome.MATCHES and not golden.sealed:
        lines.append(f"{_UNSEALED}; to add one, delete the file and run {update}")
    if outcome is Outcome.MATCHES:
        lines += target.upgrade_advice(golden)
    return Report(target, outcome, checks, tuple(lines))


def update_golden(
    target: Target[G],
    progress: Progress = silent,
    memo: Memo | None = None,
    *,
    force: bool = False,
    dry_run: bool = False,
    upgrade: bool = False,
) -> Report:
    try:
        report, golden = _propose(target, progress, memo or Memo(), force, upgrade)
        if golden is not None and not dry_run:
            target.write(golden)
    except Stale as stale:  # though it was recorded a moment ago
        reason = f"the inputs change from one call to the next: {stale.args[0]}"
        return Report.not_compared(target, Outcome.INVALID, reason)
    except UsageError as error:
        return Report.not_compared(target, Outcome.INVALID, str(error))
    return report


def _propose(
    target: Target[G], progress: Progress, memo: Memo, force: bool, upgrade: bool
) -> tuple[Report, G | None]:
    """The report, and the file's new content if it is to be written."""
    old, before, changes = None, list[Check](), list[str]()
    if target.path.exists():
        try:
            for check in target.replay(old := target.read(), progress, memo):
                before.append(replace(check, rerun=target.check_command))
                if not check.ok:
                    break
            else:
                if not (upgrade and target.is_outdated(old)):
                    return Report(target, Outcome.UNCHANGED, tuple(before)), None
        except (Stale, Damaged) as error:
            changes += error.args
    # Where only the numbers moved, the same inputs keep the diff down to them.
    new = target.record(old if before and before[0].tally.steps else None, progress)
    if isinstance(new, Check):
        return Report(target, Outcome.UNVERIFIED, (replace(new, rerun=target.update_command),)), None
    checks = tuple(
        replace(check, rerun=target.update_command) for check in target.replay(new, progress, memo)
    )
    if outdated := old is not None and target.is_outdated(old):
        matched = not changes and all(check.ok for check in before)
        changes.append(_UPGRADED if matched else _REWRITTEN)
    changes += target.changes(old, new, before[0].findings if before else ())
    if failing := ", ".join(check.mode for check in checks if not check.ok):
        if not force:
            refusal = f"nothing was written, because {failing} did not pass; mend that, or force the update"
            return Report(target, Outcome.REFUSED, checks, (refusal,)), None
        if before and before[0].ok and not (upgrade and outdated):
            return Report(target, Outcome.UNCHANGED, checks), None
        changes.append("forced, in spite of this:")
    return Report(
        target, Outcome.UPDATED if target.path.exists() else Outcome.CREATED, checks, (*changes,)
    ), new
