"""Checks a golden file, of a model or an op, or updates it if the candidates agree with the new one."""

from dataclasses import replace
from typing import Any

from graphparity.base.words import Progress, silent
from graphparity.errors import UsageError
from graphparity.flow.memo import Memo
from graphparity.golden.changes import with_provenance
from graphparity.golden.target import G, GoldenReport, GoldenState, GoldenTarget, Stale
from graphparity.results.check import Check, OpenCheck, Verdict
from graphparity.store.envelope import Damaged

_OUTCOMES = {
    Verdict.PASS: GoldenState.MATCHES,
    Verdict.MISMATCH: GoldenState.REGRESSED,
    Verdict.UNVERIFIED: GoldenState.UNVERIFIED,
}


def check_golden(
    target: GoldenTarget[Any], progress: Progress = silent, memo: Memo | None = None
) -> GoldenReport:
    update = f"`{target.update_command}`"
    if not target.path.exists():
        return GoldenReport.not_compared(
            target, GoldenState.MISSING, f"there is no golden file; write it with {update}"
        )
    try:
        golden = target.read()
        replayed = list(target.replay(golden, progress, memo or Memo()))
    except Stale as stale:
        return GoldenReport.not_compared(
            target, GoldenState.STALE, *stale.args, f"if that is meant, run {update}"
        )
    except Damaged as error:
        return GoldenReport.not_compared(target, GoldenState.INVALID, f"{error}; restore it, or run {update}")
    except UsageError as error:
        return GoldenReport.not_compared(target, GoldenState.INVALID, str(error))
    # The file holds the reference's provenance, from which a mode's may rightly differ.
    checks = tuple(
        with_provenance(
            replace(check, rerun=target.check_command, golden=True),
            golden.provenance,
            replayed[0].judgement.provenance or check.judgement.provenance,
        ).close()
        for check in replayed
    )
    outcome, lines = _OUTCOMES[Verdict.worst(check.verdict for check in checks)], []
    if checks[0].numbers_differ:
        lines.append(f"the reference itself has moved; if that is meant, run {update}")
    if outcome is GoldenState.MATCHES:
        lines += golden.vintage.advice(update, target.upgrade_flag)
    return GoldenReport(target, outcome, checks, tuple(lines))


def update_golden(
    target: GoldenTarget[G],
    progress: Progress = silent,
    memo: Memo | None = None,
    *,
    force: bool = False,
    dry_run: bool = False,
    upgrade: bool = False,
) -> GoldenReport:
    try:
        report, golden = _propose(target, progress, memo or Memo(), force, upgrade)
        if golden is not None and not dry_run:
            target.write(golden)
    except Stale as stale:  # though it was recorded a moment ago
        reason = f"the inputs change from one call to the next: {stale.args[0]}"
        return GoldenReport.not_compared(target, GoldenState.INVALID, reason)
    except UsageError as error:
        return GoldenReport.not_compared(target, GoldenState.INVALID, str(error))
    return report


def _propose(
    target: GoldenTarget[G], progress: Progress, memo: Memo, force: bool, upgrade: bool
) -> tuple[GoldenReport, G | None]:
    """The report, and the file's new content if it is to be written."""
    old, before, changes = None, list[Check](), list[str]()
    if target.path.exists():
        try:
            for check in target.replay(old := target.read(), progress, memo):
                before.append(replace(check, rerun=target.check_command).close())
                if not before[-1].ok:
                    break
            else:
                if not (upgrade and old.vintage.outdated):
                    return GoldenReport(target, GoldenState.UNCHANGED, tuple(before)), None
        except (Stale, Damaged) as error:
            changes += error.args
    # Where only the numbers moved, the same inputs keep the diff down to them.
    new = target.record(old if before and before[0].tally.steps else None, progress)
    if isinstance(new, OpenCheck):
        return GoldenReport(
            target, GoldenState.UNVERIFIED, (replace(new, rerun=target.update_command).close(),)
        ), None
    checks = tuple(
        replace(check, rerun=target.update_command).close() for check in target.replay(new, progress, memo)
    )
    vintage = old.vintage if old else new.vintage
    changes += vintage.farewell(matched=not changes and all(check.ok for check in before))
    changes += target.changes(old, new, before[0].findings if before else ())
    if failing := ", ".join(check.mode for check in checks if not check.ok):
        if not force:
            refusal = f"nothing was written, because {failing} did not pass; mend that, or force the update"
            return GoldenReport(target, GoldenState.REFUSED, checks, (refusal,)), None
        if before and before[0].ok and not (upgrade and vintage.outdated):
            return GoldenReport(target, GoldenState.UNCHANGED, checks), None
        changes.append("forced, in spite of this:")
    return GoldenReport(
        target, GoldenState.UPDATED if target.path.exists() else GoldenState.CREATED, checks, (*changes,)
    ), new
