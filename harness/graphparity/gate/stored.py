"""A gate's JSON, read back into rows."""

from pathlib import Path
from typing import Any

from graphparity.errors import UsageError
from graphparity.files import read_json
from graphparity.gate.rows import Row, Status
from graphparity.result import SCHEMA, Check, Result
from graphparity.schema import from_data


def read_stored(path: str | Path) -> tuple[dict[str, Any], list[Row]]:
    """The file's fields and its rows. A result that is not the gate's has rows with no case name."""
    data = read_json(path, "write it again with --json")
    if not isinstance(data, dict) or type(data.get("schema")) is not int:
        raise UsageError(f"{path} is not a graphparity result; write one with --json")
    if data["schema"] > SCHEMA:
        raise UsageError(f"{path} has schema {data['schema']}, newer than {SCHEMA}; upgrade graphparity")
    checks = from_data(Result, data, str(path), ignore_unknown=True).checks
    return data, [_row(check, fields) for check, fields in zip(checks, data["checks"], strict=True)]


def _row(check: Check, fields: dict[str, Any]) -> Row:
    status = Status(fields["status"] if fields.get("status") in list(Status) else check.verdict.value)
    name = str(fields.get("name", "")) if "status" in fields else ""
    return Row(name, check, status, fields.get("golden") is True, str(fields.get("remark", "")))
