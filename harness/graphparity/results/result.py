"""A result holds the checks of one run, and is stored as JSON. Every report is drawn from it alone."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphparity.base.files import write_text
from graphparity.base.judgement import Finding
from graphparity.base.schema import fields_to_data, to_data
from graphparity.errors import ParityError
from graphparity.results.check import Check, Verdict
from graphparity.results.text import render_check

RESULT_SCHEMA = 1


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
        return {"schema": RESULT_SCHEMA, "verdict": to_data(self.verdict), **fields_to_data(self)}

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


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(to_data(value), allow_nan=False) + "\n")
