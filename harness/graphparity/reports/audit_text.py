"""Renders an audit as text for a terminal."""

from collections.abc import Iterator, Sequence

from graphparity.audit.outcome import Audit, Outcome, Trial
from graphparity.base.result import Result
from graphparity.base.text import printable


def render_audit(audit: Audit) -> str:
    clean = Result(audit.clean)
    if not clean.ok:
        return f"{clean}\n\nNothing was injected: an audit needs a check that passes to begin with."
    check = audit.clean[0]
    lines = [f"AUDIT  {check.model}  {check.mode}  {check.dtype}", ""]
    for rows in audit_tables(audit):
        lines += [*_table(rows), ""]
    return "\n".join(map(printable, [*lines, *audit_totals(audit), audit.verdict.upper()]))


def audit_tables(audit: Audit) -> Iterator[list[tuple[str, str, str, str]]]:
    """The faults and the harmless changes, each under a heading row."""
    for title, harmless in (("fault", False), ("harmless change", True)):
        rows = [_row(t, audit.clean[0].dtype) for t in audit.trials if t.change.harmless == harmless]
        if rows:
            yield [(title, "this check", "fixed rule", ""), *rows]


def _row(trial: Trial, dtype: str) -> tuple[str, str, str, str]:
    if trial.measured is Outcome.NOT_APPLICABLE:
        return trial.change.name, trial.measured, "", trial.reason
    bad = trial.measured in (Outcome.MISSED, Outcome.FALSE_ALARM)
    details = []
    if trial.size is not None:
        size = trial.change.size_format.format(trial.size)
        details.append(f"down to {size}" if trial.finding else f"even at {size}")
    if trial.finding:
        by = "" if trial.dtype == dtype else f"by the {trial.dtype} twin, "
        at = "" if trial.finding.place.startswith(("over ", "in ", "from ", "at ", "two ")) else "at "
        details.append(by + at + trial.finding.place)
    elif trial.measured is Outcome.UNVERIFIED:
        details.append(trial.reason)
    else:
        details.append(f"the worst error is {trial.margin:.0%} of its limit")
    return (
        trial.change.name,
        trial.measured.upper() if bad else trial.measured,
        trial.fixed,
        ", ".join(details),
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def audit_totals(audit: Audit) -> Iterator[str]:
    for label, harmless, outcome in (
        ("faults caught", False, Outcome.CAUGHT),
        ("false alarms", True, Outcome.FALSE_ALARM),
    ):
        if trials := audit.applicable(harmless):
            ours, theirs = sum(t.measured is outcome for t in trials), sum(t.fixed is outcome for t in trials)
            total = len(trials)
            yield f"{label}: {ours} of {total}; the fixed rule (4 prompts, 3 tokens): {theirs} of {total}"
    for check in audit.clean:
        if (temperature := check.tally.smallest_temperature) is not None:
            smallest = f"{temperature:.1%} in the temperature"
        else:
            smallest = f"{check.tally.sensitivity:.3g} in one token's log-probability"
        yield f"smallest error detected in {check.dtype}: {smallest}"
    failed = (trial for trial in audit.trials if trial.measured in (Outcome.MISSED, Outcome.FALSE_ALARM))
    if first := next(failed, None):
        yield f"to look into one, run `graphparity check` with --mode '{first.mode}'"
