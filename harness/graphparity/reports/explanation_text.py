"""Renders an explanation as text for a terminal."""

from graphparity.base.text import headline, printable
from graphparity.explain.explanation import Explanation


def render_explanation(found: Explanation) -> str:
    rows = answers(found)
    width = max(len(question) for question, _ in rows)
    return "\n".join([headline(found.check), *(f"  {q:<{width}}  {printable(answer)}" for q, answer in rows)])


def answers(found: Explanation) -> list[tuple[str, str]]:
    rows = [
        ("likely cause", found.check.likely_cause),
        ("baseline", "today's reference, which still matched the golden file" * found.check.golden),
        ("steady?", _steadiness(found)),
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
