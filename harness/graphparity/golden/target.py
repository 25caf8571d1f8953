"""A case that has a golden file, and what became of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity.flow import not_run
from graphparity.mode import Mode
from graphparity.reports.text import printable, render_check
from graphparity.result import USAGE_EXIT_CODE, Check, Verdict


@dataclass(frozen=True)
class Target:
    name: str
    path: Path
    case: Case  # its modes shape the workload
    modes: tuple[Mode, ...]  # those that are compared with the file
    check_command: str
    update_command: str

    def not_run(self, mode: Mode, failure: CouldNotRun) -> Check:
        return replace(not_run(self.case, mode, failure), rerun=self.check_command)


@dataclass(frozen=True)
class OpTarget:
    name: str
    path: Path
    ask: Callable[..., Any]  # ask("package:function", *arguments) calls it with the op's case first
    check_command: str
    update_command: str
    reference_only: bool = False  # the candidate is a known failure, which its live check watches


class Outcome(StrEnum):
    # Of a check.
    MATCHES = "matches"
    REGRESSED = "regressed"
    STALE = "stale"
    MISSING = "missing"
    # Of an update.
    UNCHANGED = "unchanged"
    CREATED = "created"
    UPDATED = "updated"
    REFUSED = "refused"
    # Of either.
    UNVERIFIED = "unverified"
    INVALID = "invalid"  # the file cannot be read, or the case names something that does not exist


OUTCOMES = {
    Verdict.PASS: Outcome.MATCHES,
    Verdict.MISMATCH: Outcome.REGRESSED,
    Verdict.UNVERIFIED: Outcome.UNVERIFIED,
}


@dataclass(frozen=True)
class Report:
    target: Target | OpTarget
    outcome: Outcome
    checks: tuple[Check, ...]  # never empty: a case that was not compared has one that says why
    lines: tuple[str, ...] = ()

    @staticmethod
    def not_compared(target: Target, outcome: Outcome, *reasons: str) -> "Report":
        check = target.not_run(target.case.reference, CouldNotRun(reasons[0]))
        return Report(target, outcome, (replace(check, reasons=reasons, rerun=""),))

    @property
    def exit_code(self) -> int:
        if self.outcome is Outcome.INVALID:
            return USAGE_EXIT_CODE
        if self.outcome in (Outcome.UNCHANGED, Outcome.CREATED, Outcome.UPDATED):
            return 0
        return Verdict.worst(check.verdict for check in self.checks).exit_code

    def __str__(self) -> str:
        lines = list(self.lines)
        if self.outcome in (Outcome.STALE, Outcome.MISSING, Outcome.INVALID):
            lines += self.checks[0].reasons
        elif self.outcome is Outcome.MATCHES:
            modes, tally = ", ".join(check.mode for check in self.checks), self.checks[0].tally
            count = f"{tally.steps} steps" if tally.steps else f"{tally.elements} elements"
            margin = max(check.tally.margin for check in self.checks)
            lines.insert(0, f"{modes}: {count} agree; the worst error is {margin:.0%} of its limit")
        else:
            for check in self.checks:
                if not check.ok:
                    lines += render_check(check).split("\n")
                elif self.exit_code:
                    lines.append(f"{check.mode} agrees")
        title = f"{self.outcome.upper()}  {self.target.name}  {self.target.path}"
        return "\n".join(map(printable, [title, *(f"  {line}" for line in lines)]))
