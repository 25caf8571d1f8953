"""A case that has a golden file, that file's name, and the report of checking or updating it."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from graphparity.base.judgement import Code, Finding, Judgement, doubting
from graphparity.base.words import Progress, printable
from graphparity.errors import UsageError
from graphparity.flow.memo import Memo
from graphparity.results.check import USAGE_EXIT_CODE, Check, OpenCheck, Verdict
from graphparity.results.text import cause_lines, render_check, rerouted
from graphparity.store.envelope import GOLDEN_KIND
from graphparity.store.migrate import Vintage

DEFAULT_FOLDER = "golden"
_LONGEST_STEM, _HEAD_BYTES = 120, 400


class Golden(Protocol):
    """What a golden file holds."""

    @property
    def provenance(self) -> dict[str, Any]: ...

    @property
    def vintage(self) -> Vintage: ...


G = TypeVar("G", bound=Golden)


class Stale(UsageError):
    """The file was written from other inputs than today's. Each argument is one reason."""


@dataclass(frozen=True)
class GoldenTarget(ABC, Generic[G]):
    """A model's case or an op's, with the place of its golden file."""

    name: str
    path: Path
    check_command: str
    update_command: str
    upgrade_flag: str = field(default="--upgrade", kw_only=True)

    @abstractmethod
    def read(self) -> G: ...

    @abstractmethod
    def write(self, golden: G) -> None: ...

    @abstractmethod
    def record(self, same_inputs: G | None, progress: Progress) -> G | OpenCheck:
        """Run the reference for a new file, perhaps on `same_inputs`. If it fails, a check says why."""

    @abstractmethod
    def replay(self, golden: G, progress: Progress, memo: Memo) -> Iterator[OpenCheck]:
        """Compare the reference, and then each candidate, with the file. Raises Stale."""

    @abstractmethod
    def changes(self, old: G | None, new: G, drift: Sequence[Finding]) -> list[str]:
        """What an update does, in words. `drift` is what today's reference showed against the old file."""

    @abstractmethod
    def blank(self) -> OpenCheck:
        """A check that only names the reference."""


class GoldenState(StrEnum):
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
class GoldenReport:
    target: GoldenTarget[Any]
    outcome: GoldenState
    checks: tuple[Check, ...]  # never empty: a case that was not compared has one that says why
    lines: tuple[str, ...] = ()

    @staticmethod
    def not_compared(target: GoldenTarget[Any], outcome: GoldenState, *reasons: str) -> "GoldenReport":
        check = replace(target.blank(), rerun="") + Judgement(doubts=doubting(Code.NOT_RUN, *reasons))
        return GoldenReport(target, outcome, (check.close(),))

    @property
    def was_compared(self) -> bool:
        return self.outcome not in (GoldenState.STALE, GoldenState.MISSING, GoldenState.INVALID)

    @property
    def exit_code(self) -> int:
        if self.outcome is GoldenState.INVALID:
            return USAGE_EXIT_CODE
        if self.outcome in (GoldenState.UNCHANGED, GoldenState.CREATED, GoldenState.UPDATED):
            return 0
        return Verdict.worst(check.verdict for check in self.checks).exit_code

    def __str__(self) -> str:
        lines = [*dict.fromkeys(line for check in self.checks for line in cause_lines(check)), *self.lines]
        if not self.was_compared:
            lines += self.checks[0].reasons
        elif self.outcome is GoldenState.MATCHES:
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
                    lines += render_check(check, with_cause=False).split("\n")
                elif self.exit_code:
                    lines.append(f"{check.mode} agrees")
        title = f"{self.outcome.upper()}  {self.target.name}  {self.target.path}"
        return "\n".join(map(printable, [title, *(f"  {line}" for line in lines)]))


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")


def file_name(name: str) -> str:
    """One plain file name, whatever the case is called. A name that had to change gets a hash."""
    stem = slug(name)[:_LONGEST_STEM]
    if stem != name or not stem:
        mark = hashlib.sha256(name.encode("utf-8", "backslashreplace")).hexdigest()[:8]
        stem = f"{stem}-{mark}".lstrip("-")
    return f"{stem}.json"


def orphans(folder: Path, names: Iterable[str]) -> list[Path]:
    """Golden files that none of these cases owns. Other files and subfolders are never counted."""
    owned = {file_name(name).lower() for name in names}
    return [path for path in sorted(folder.glob("*.json")) if path.name.lower() not in owned and _ours(path)]


def _ours(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return f'"{GOLDEN_KIND}"'.encode() in file.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError:  # another run has just removed it, or it is someone else's
        return False
