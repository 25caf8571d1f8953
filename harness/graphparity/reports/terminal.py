"""An audit and an explanation as text for a terminal."""

from collections.abc import Iterator, Sequence

from graphparity.audit import Audit, Detection, Trial
from graphparity.base.words import printable
from graphparity.explain.explanation import Explanation
from graphparity.results.result import Result
from graphparity.results.text import headline


def render_audit(audit: Audit) -> str:
    clean = Result(audit.clean)
    if not clean.ok:
        return f"{clean}\n\nNothing was injected: an audit needs a check that passes to begin with."
    check = audit.clean[0]
    lines = [f"AUDIT  {check.model}  {check.mode}  {check.dtype}", ""]
    for rows in audit_tables(audit):
        lines += [*table_lines(rows), ""]
    return "\n".join(map(printable, [*lines, *audit_totals(audit), audit.verdict.upper()]))


def audit_tables(audit: Audit) -> Iterator[list[tuple[str, str, str, str]]]:
    """The faults and the harmless changes, each under a heading row."""
    for title, harmless in (("fault", False), ("harmless change", True)):
        rows = [_row(t, audit.clean[0].dtype) for t in audit.trials if t.change.harmless == harmless]
        if rows:
            yield [(title, "this check", "fixed rule", ""), *rows]


def _row(trial: Trial, dtype: str) -> tuple[str, str, str, str]:
    if trial.measured is Detection.NOT_APPLICABLE:
        return trial.change.name, trial.measured, "", trial.reason
    bad = trial.measured in (Detection.MISSED, Detection.FALSE_ALARM)
    details = []
    if trial.size is not None:
        size = trial.change.size_format.format(trial.size)
        details.append(f"down to {size}" if trial.finding else f"even at {size}")
    if trial.finding:
        by = "" if trial.dtype == dtype else f"by the {trial.dtype} twin, "
        at = "" if trial.finding.place.startswith(("over ", "in ", "from ", "at ", "two ")) else "at "
        details.append(by + at + trial.finding.place)
    elif trial.measured is Detection.UNVERIFIED:
        details.append(trial.reason)
    else:
        details.append(f"the worst error is {trial.margin:.0%} of its limit")
    return (
        trial.change.name,
        trial.measured.upper() if bad else trial.measured,
        trial.fixed,
        ", ".join(details),
    )


def table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def audit_totals(audit: Audit) -> Iterator[str]:
    for label, harmless, outcome in (
        ("faults caught", False, Detection.CAUGHT),
        ("false alarms", True, Detection.FALSE_ALARM),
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
    failed = (trial for trial in audit.trials if trial.measured in (Detection.MISSED, Detection.FALSE_ALARM))
    if first := next(failed, None):
        yield f"to look into one, run `graphparity check` with --mode '{first.mode}'"


def render_explanation(found: Explanation) -> str:
    rows = answers(found)
    width = max(len(question) for question, _ in rows)
    return "\n".join([headline(found.check), *(f"  {q:<{width}}  {printable(answer)}" for q, answer in rows)])


def answers(found: Explanation) -> list[tuple[str, str]]:
    rows = [
        ("likely cause", found.check.likely_cause),
        ("baseline", "today's reference, which still matched the golden file" * found.check.golden),
        ("slip", found.slip),
        ("repeatable", _steadiness(found) * bool(found.check.case)),
        ("trigger", found.trigger),
    ]
    if found.shrunk:
        rows.append(("", found.shrunk.findings[0].message))
    rows.append(("setting", ", ".join(found.settings)))
    rows += [("ingredient", found.needed), *(("", lesson) for lesson in found.ingredients)]
    rows += [("place", found.module or found.place), ("", found.place if found.module else "")]
    if found.reproduction:
        state = "it was run, and fails" if found.confirmed else "NOT confirmed to fail"
        rows.append(("reproduction", f"{found.reproduction} ({state})"))
    return [row for row in (*rows, ("incomplete", found.stopped)) if row[1]]


def _steadiness(found: Explanation) -> str:
    rate = f"it failed in {found.failures} of {found.runs} reruns"
    if not found.runs:
        return "not known"
    if not found.failures and found.check.golden:
        return f"flaky, mended since, or too small to show against today's reference: {rate}"
    if not found.failures:
        return f"flaky, or mended since: {rate}"
    if not found.flaky:
        return f"yes: {rate}, at the same steps"
    return f"flaky: {rate} ({found.failures / found.runs:.0%})" + (
        ", at changing steps" if found.failures == found.runs else ""
    )
