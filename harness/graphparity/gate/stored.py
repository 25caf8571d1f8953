"""An earlier gate's JSON: its rows, and what has changed since. The changes never decide an exit code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base.check import Check
from graphparity.base.mode import canonical
from graphparity.base.result import read_with_fields
from graphparity.base.text import printable
from graphparity.gate.rows import Row, Status

# A passing check is worth a line when its error has doubled and takes this share of its limit.
_NOTABLE_MARGIN = 0.5
_VERSIONS = ("torch", "transformers", "hardware")


def read_stored(path: str | Path) -> tuple[dict[str, Any], list[Row]]:
    """The file's fields and its rows. A result that is not the gate's has rows with no case name."""
    result, data = read_with_fields(path)
    return data, [_row(check, fields) for check, fields in zip(result.checks, data["checks"], strict=True)]


def _row(check: Check, fields: dict[str, Any]) -> Row:
    status = Status(fields["status"] if fields.get("status") in list(Status) else check.verdict.value)
    name = str(fields.get("name", "")) if "status" in fields else ""
    return Row(name, check, status, fields.get("golden") is True, str(fields.get("remark", "")))


def changes(earlier: Sequence[Row], rows: Sequence[Row]) -> list[str]:
    respelt = (replace(row, check=replace(row.check, mode=canonical(row.check.mode))) for row in earlier)
    before = {(row.name, row.title): row for row in respelt}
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
