"""A result holds the checks of one run, and is stored as JSON. Every report is drawn from it alone."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphparity.base.check import Check, Finding, Verdict
from graphparity.base.errors import UsageError
from graphparity.base.files import read_json, write_text
from graphparity.base.schema import fields_to_data, from_data, to_data
from graphparity.base.text import render_check

SCHEMA = 1


@dataclass(frozen=True, repr=False)
class Result:
    checks: tuple[Check, ...]

    @property
    def verdict(self) -> Verdict:
        return Verdict.worst(check.verdict for check in self.checks)

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for check in self.checks for finding in check.findings)

    def assert_ok(self) -> "Result":
        __tracebackhide__ = True
        if not self.ok:
            raise ParityError(self)
        return self

    def to_data(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "verdict": to_data(self.verdict), **fields_to_data(self)}

    def __bool__(self) -> bool:
        """True only on `pass`, so that `assert check(...)` fails on a mismatch."""
        return self.ok

    @property
    def summary(self) -> str:
        counts = Counter(check.verdict for check in self.checks)
        listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
        return f"{self.verdict.upper()}: {listed or 'nothing was checked'}"

    def __repr__(self) -> str:
        blocks = [render_check(check) for check in self.checks]
        return "\n\n".join(blocks if len(blocks) == 1 else [*blocks, self.summary])


class ParityError(AssertionError):
    """Raised by `assert_ok` and the other asserting functions when the verdict is not `pass`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(to_data(value), allow_nan=False) + "\n"


def read_result(path: str | Path) -> Result:
    """Read a result. It is a pass only if the whole run was, which one shard or an unfinished run is not."""
    result, data = read_with_fields(path)
    if not result.ok or data.get("verdict", Verdict.PASS) == Verdict.PASS:
        return result
    reason = "these checks pass, but the run as a whole did not"
    if data.get("shard"):
        reason = "this is one shard; `graphparity merge` gives the gate's verdict"
    rest = Check("the whole run", "", "", Verdict.UNVERIFIED, reasons=(str(data.get("unfinished", reason)),))
    return Result((*result.checks, rest))


def read_with_fields(path: str | Path) -> tuple[Result, dict[str, Any]]:
    """Read a result and its raw JSON fields, which include those that only the gate writes."""
    data = read_json(path, SCHEMA, "write it again with --json")
    if not isinstance(data, dict) or type(data.get("schema")) is not int:
        raise UsageError(f"{path} is not a graphparity result; write one with --json")
    return from_data(Result, data, str(path), ignore_unknown=True), data
