"""A gate's JSON, read back into rows."""

from pathlib import Path
from typing import Any

from graphparity.errors import UsageError
from graphparity.gate.rows import Row, Status
from graphparity.reports.json_file import read_with_fields, write_json
from graphparity.result import Check


def read_stored(path: str | Path) -> tuple[dict[str, Any], list[Row]]:
    """The file's fields and its rows. A result that is not the gate's has rows with no case name."""
    result, data = read_with_fields(path)
    return data, [_row(check, fields) for check, fields in zip(result.checks, data["checks"], strict=True)]


def mark_unfinished(path: str | Path) -> None:
    """If an earlier shard's result lies here, no merge may take it for that of a run which then fails."""
    try:
        data = read_with_fields(path)[1] if Path(path).is_file() else {}
    except (UsageError, OSError):  # a merge refuses it too
        return
    if isinstance(shard := data.get("shard"), dict):
        write_json(path, data | {"shard": shard | {"rows": None}})


def _row(check: Check, fields: dict[str, Any]) -> Row:
    status = Status(fields["status"] if fields.get("status") in list(Status) else check.verdict.value)
    name = str(fields.get("name", "")) if "status" in fields else ""
    return Row(name, check, status, fields.get("golden") is True, str(fields.get("remark", "")))
