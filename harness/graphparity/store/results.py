"""Reads a stored result."""

from pathlib import Path
from typing import Any

from graphparity.base.schema import from_data
from graphparity.errors import UsageError
from graphparity.results.check import Verdict, unverified
from graphparity.results.result import RESULT_SCHEMA, Result
from graphparity.store import migrate
from graphparity.store.envelope import Damaged, read_fields


def read_result(path: str | Path) -> Result:
    """Read a result. It is a pass only if the whole run was, which one shard or an unfinished run is not."""
    result, data = read_with_fields(path)
    if not result.ok or data.get("verdict", Verdict.PASS) == Verdict.PASS:
        return result
    reason = "these checks pass, but the run as a whole did not"
    if data.get("shard"):
        reason = "this is one shard; `graphparity merge` gives the gate's verdict"
    return Result((*result.checks, unverified("the whole run", str(data.get("unfinished", reason)))))


def read_with_fields(path: str | Path) -> tuple[Result, dict[str, Any]]:
    """Read a result and its raw JSON fields, which include those that only the gate writes."""
    try:
        data = migrate.todays_result(read_fields(path, RESULT_SCHEMA))
    except Damaged as error:
        raise UsageError(f"{error}; write it again with --json") from None
    if type(data.get("schema")) is not int:
        raise UsageError(f"{path} is not a graphparity result; write one with --json")
    return from_data(Result, data, str(path), ignore_unknown=True), data
