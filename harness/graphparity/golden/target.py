"""A case that has a golden file, and the report of checking or updating that file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, TypeVar

from graphparity.base.check import USAGE_EXIT_CODE, Check, Finding, Verdict
from graphparity.base.errors import UsageError
from graphparity.base.text import cause_lines, printable, render_check, rerouted
from graphparity.flow.memo import Memo
from graphparity.workers.worker import Progress

G = TypeVar("G")  # what the file holds


class Stale(UsageError):
    """The file was written from other inputs than today's. Each argument is one reason."""


@dataclass(frozen=True)
class Target(ABC, Generic[G]):
    """A model's case or an op's, with the place of its golden file."""

    name: str
    path: Path
    check_command: str
    update_command: str

    @abstractmethod
    def read(self) -> G: ...

    @abstractmethod
    def write(self, golden: G) -> None: ...

    @abstractmethod
    def record(self, same_inputs: G | None, progress: Progress) -> G | Check:
        """Run the reference for a new file, perhaps on `same_inputs`. If it fails, a check says why."""

    @abstractmethod
    def replay(self, golden: G, progress: Progress, memo: Memo) -> Iterator[Check]:
        """Compare the reference, and then each candidate, with the file. Raises Stale."""

    @abstractmethod
    def changes(self, old: G | None, new: G, drift: Sequence[Finding]) -> list[str]:
        """What an update does, in words. `drift` is what today's reference showed against the old file."""

    @abstractmethod
    def blank(self) -> Check:
        """An `unverified` check that only names the reference."""

    def is_outdated(self, golden: G) -> bool:
        """Whether the file was written under an earlier rule than a new one would be."""
        return False

    def upgrade_advice(self, golden: G) -> list[str]:
        """A line for an outdated file that today's rule would sharpen."""
        return []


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


@dataclass(frozen=True)
class Report:
    target: Target[Any]
    outcome: Outcome
    checks: tuple[Check, ...]  # never empty: a case that was not compared has one that says why
    lines: tuple[str, ...] = ()

    @staticmethod
    def not_compared(target: Target[Any], outcome: Outcome, *reasons: str) -> "Report":
        return Report(target, outcome, (replace(target.blank(), reasons=reasons, rerun=""),))

    @property
    def was_compared(self) -> bool:
        return self.outcome not in (Outcome.STALE, Outcome.MISSING, Outcome.INVALID)

    @property
    def exit_code(self) -> int:
        if self.outcome is Outcome.INVALID:
            return USAGE_EXIT_CODE
        if self.outcome in (Outcome.UNCHANGED, Outcome.CREATED, Outcome.UPDATED):
            return 0
        return Verdict.worst(check.verdict for check in self.checks).exit_code

    def __str__(self) -> str:
        lines = [*dict.fromkeys(line for check in self.checks for line in cause_lines(check)), *self.lines]
        if not self.was_compared:
            lines += self.checks[0].reasons
        elif self.outcome is Outcome.MATCHES:
            modes, tally = ", ".join(check.mode for check in self.checks), self.checks[0].tally
            count = f"{tally.steps} steps" if tally.steps else f"{tally.elements} elements"
            margin = max(check.tally.margin for check in self.checks)
            lines.insert(0, f"{modes}: {count} agree; the worst error is {margin:.0%} of its limit")
            lines += (
                f"{check.mode}: {rerouted(check.tally)}" for check in self.checks if check.tally.uncompared
            )
        else:
            for check in self.checks:
                if not check.ok:
                    lines += render_check(replace(check, likely_cause="")).split("\n")
                elif self.exit_code:
                    lines.append(f"{check.mode} agrees")
        title = f"{self.outcome.upper()}  {self.target.name}  {self.target.path}"
        return "\n".join(map(printable, [title, *(f"  {line}" for line in lines)]))
