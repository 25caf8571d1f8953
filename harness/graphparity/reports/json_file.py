"""A result as JSON. Later releases may add fields, and readers pass over those that they do not know."""

import json
from pathlib import Path
from typing import Any

from graphparity.errors import UsageError
from graphparity.files import read_json, write_text
from graphparity.result import SCHEMA, Result
from graphparity.schema import from_data, to_data


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(to_data(value), allow_nan=False) + "\n"


def read_result(path: str | Path) -> Result:
    return read_with_fields(path)[0]


def read_with_fields(path: str | Path) -> tuple[Result, dict[str, Any]]:
    """The fields include those that only the gate writes."""
    data = read_json(path, "write it again with --json")
    if not isinstance(data, dict) or type(data.get("schema")) is not int:
        raise UsageError(f"{path} is not a graphparity result; write one with --json")
    if data["schema"] > SCHEMA:
        raise UsageError(f"{path} has schema {data['schema']}, newer than {SCHEMA}; upgrade graphparity")
    return from_data(Result, data, str(path), ignore_unknown=True), data
