"""The gate's rows as Markdown, for a CI job's summary page or a pull request."""

import re
from collections.abc import Iterator, Sequence

from graphparity.base.words import printable
from graphparity.gate.rows import GateResult, GateRow, Status
from graphparity.results.check import Check
from graphparity.results.text import times_the_limit

MAX_BYTES = 2**20  # GitHub drops a step's whole summary when it is larger

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#!:@]")
_CUT = "\n\nThe rest does not fit here; the JSON result has every check.\n"
_LONGEST_CELL = 200
_LONGEST_CAUSE = 800
_LONGEST_DETAILS = 8000


def render_markdown(result: GateResult, changes: Sequence[str] | None = None, limit: int = MAX_BYTES) -> str:
    """Render the result in at most `limit` bytes. What matters most comes first, and is cut last."""
    pieces: list[str] = []
    room = limit - len(_CUT)
    for piece in _pieces(result, changes):
        room -= len(piece.encode())
        if room < 0:
            return "".join(pieces) + _CUT if pieces else ""
        pieces.append(piece)
    return "".join(pieces)


def _pieces(result: GateResult, changes: Sequence[str] | None) -> Iterator[str]:
    """The report in pieces, after any of which it may be truncated."""
    yield f"## graphparity\n\n**{result.summary}**\n"
    yield from (f"\n{_text(note)}\n" for note in result.remarks)
    failing = [row for row in result.rows if row.exit_code]
    yield from _table("Failing", failing)
    if changes is not None:
        yield "\n### Against the earlier result\n\n" + ("" if changes else "Nothing changed.\n")
        yield from (f"- {_text(change)}\n" for change in changes)
    for row in failing:
        details = row.details[:_LONGEST_DETAILS]
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", details))])
        yield f"\n#### {_cell(row.name)}: {_cell(row.title)}\n\n{fence}text\n{details}\n{fence}\n"
    others = [row for row in result.rows if not row.exit_code]
    yield from _table("Not failing", sorted(others, key=lambda row: row.status is Status.PASS))


def _table(heading: str, rows: Sequence[GateRow]) -> Iterator[str]:
    if rows:
        yield f"\n### {heading}\n\n| Status | Case | Check | Steps | Error | Why |\n"
        yield "|---|---|---|--:|--:|---|\n"
    for row in rows:
        cells = (row.status.value, row.name, row.title, str(row.check.tally.steps or ""), _error(row.check))
        yield f"| {' | '.join(map(_cell, cells))} | {_cell(row.cause, _LONGEST_CAUSE)} |\n"


def _error(check: Check) -> str:
    """The error of the finding that the row names; with no finding, the worst."""
    if check.findings:
        return times_the_limit(check.findings[0])
    return f"{check.tally.margin:.0%} of its limit" if check.tally.steps or check.tally.tensors else ""


def _cell(text: str, longest: int = _LONGEST_CELL) -> str:
    return _text(text if len(text) <= longest else f"{text[:longest]}...")


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
