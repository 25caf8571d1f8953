"""What changed against an earlier JSON result. It informs, and never decides the exit code."""

from collections.abc import Sequence
from pathlib import Path

from graphparity.gate.rows import Row
from graphparity.gate.stored import read_stored
from graphparity.reports.text import printable

# A passing check is worth a line when its error has doubled and takes this share of its limit.
_NOTABLE_MARGIN = 0.5
_VERSIONS = ("torch", "transformers", "hardware")


def read_rows(path: str | Path) -> list[Row]:
    """From the gate's JSON, or from any other result, whose checks have no case name."""
    return read_stored(path)[1]


def changes(earlier: Sequence[Row], rows: Sequence[Row]) -> list[str]:
    before = {(row.name, row.title): row for row in earlier}
    lines, surroundings, seen = [], [], set()
    for row in rows:
        key = (row.name, row.title) if (row.name, row.title) in before else ("", row.title)
        if (was := before.get(key)) is None:
            lines.append(f"{_label(row)}: new, {row.status}")
            continue
        seen.add(key)
        lines += [f"{_label(row)}: {change}" for change in _differences(was, row)]
        for name in dict.fromkeys((row.check.engine, *_VERSIONS)):
            old, new = was.check.provenance.get(name), row.check.provenance.get(name)
            if old and new and old != new:
                surroundings.append(f"{name} was {old}, and is {new}")
    lines += [
        f"{_label(row)}: no longer run; it was {row.status}" for key, row in before.items() if key not in seen
    ]
    return [printable(line) for line in (*dict.fromkeys(surroundings), *lines)]


def _differences(was: Row, row: Row) -> list[str]:
    if was.status is not row.status:
        return [f"was {was.status}, and is {row.status}"]
    old, new = was.check.tally.margin, row.check.tally.margin
    if row.check.ok and new >= max(2 * old, _NOTABLE_MARGIN):
        return [f"its worst error grew from {old:.0%} to {new:.0%} of its limit"]
    return []


def _label(row: Row) -> str:
    return f"{row.name}: {row.title}" if row.name else row.title
