"""The gate's result: a row with a status for each check, and the exit code for them all."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from graphparity.base.schema import to_data
from graphparity.base.words import printable
from graphparity.config.matrix import KnownFailure
from graphparity.errors import UsageError
from graphparity.results.check import USAGE_EXIT_CODE, Check, Verdict
from graphparity.results.result import RESULT_SCHEMA
from graphparity.results.text import cause_lines, finding_size, render_check

MAX_SHARDS = 10_000

_EXIT_CODES_WORST_FIRST = (Verdict.MISMATCH.exit_code, USAGE_EXIT_CODE, Verdict.UNVERIFIED.exit_code)


@dataclass(frozen=True)
class Origin:
    """What all shards of one gate have in common."""

    config: str  # a digest of the chosen cases, with --device applied
    goldens: str  # and of their golden files
    skip_unavailable: bool
    version: str
    commit: str | None  # None outside a git repository
    sources: str | None = None  # a digest of the user's source files, committed or not; older files lack it
    # The same for the project's folder alone, with its config and what that names.
    checkout: str | None = None


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int
    origin: Origin
    cases: dict[str, int]  # each case of the whole gate, in order, with its shard's index
    rows: dict[str, int] | None = None  # how many each of its own cases gave; None until it has finished

    def __post_init__(self) -> None:
        indices = (self.index, *self.cases.values())
        if not all(1 <= index <= self.count <= MAX_SHARDS for index in indices):
            raise UsageError(f"shard {self} is numbered wrongly; write it again with `gate --shard`")

    def cases_of(self, index: int) -> list[str]:
        return [name for name, owner in self.cases.items() if owner == index]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class Status(StrEnum):
    PASS = "pass"
    KNOWN = "known failure"
    SKIPPED = "skipped"
    MISMATCH = "mismatch"
    REGRESSED = "regressed"
    FIXED = "unexpected pass"
    DEVIANT = "different failure"
    INVALID = "invalid"
    UNVERIFIED = "unverified"
    STALE = "stale"
    MISSING = "missing"


@dataclass(frozen=True)
class GateRow:
    name: str  # the case's
    check: Check
    status: Status
    golden: bool = False  # compared with a golden file, not with a live reference
    remark: str = ""
    known_excess: float = 0.0  # of a known mismatch with no `max_error`: its `largest_excess` before it grew

    @property
    def exit_code(self) -> int:
        if self.status in (Status.PASS, Status.KNOWN, Status.SKIPPED):
            return 0
        if self.status is Status.INVALID:
            return USAGE_EXIT_CODE
        return self.check.verdict.exit_code or Verdict.MISMATCH.exit_code

    @property
    def title(self) -> str:
        """What was checked, within its case."""
        check = self.check
        twin = f"(twin of {check.twin_of})" if check.twin_of else ""
        words = (check.model, check.mode, check.dtype, twin, "(golden)" if self.golden else "")
        return printable("  ".join(filter(None, words)))

    @property
    def cause(self) -> str:
        """One line on why it did not simply pass, or on what its pass leaves in doubt."""
        check = self.check
        what = check.notes if self.status is Status.PASS else check.reasons
        for first in check.findings[:1]:
            what = (": ".join(filter(None, (first.place, first.message))), finding_size(first))
        return printable("; ".join(filter(None, (*cause_lines(check), self.remark, *what))))

    @property
    def headline(self) -> str:
        return f"{self.status.upper()}  {printable(self.name)}: {self.title}"

    @property
    def details(self) -> str:
        """Indented lines, safe to print."""
        first = (f"  {printable(line)}" for line in (*cause_lines(self.check), self.remark) if line)
        return "\n".join([*first, *render_check(self.check, with_cause=False).split("\n")[1:]])

    def __str__(self) -> str:
        if self.exit_code:
            return f"{self.headline}\n{self.details}"
        return f"{self.headline}\n  {self.cause}" if self.cause else self.headline

    def to_data(self) -> dict[str, Any]:
        """The check's fields and the row's, flat, so that any reader of a result can read the gate's."""
        added: dict[str, Any] = {
            "name": self.name,
            "status": self.status.value,
            "golden": self.golden,
            "remark": self.remark,
        }
        added |= {"known_excess": self.known_excess} if self.known_excess else {}
        return {**added, **to_data(self.check), "golden": self.golden}


@dataclass(frozen=True)
class GateResult:
    rows: tuple[GateRow, ...]
    notes: tuple[str, ...] = ()
    shard: Shard | None = None  # these rows are only that part of the gate

    @property
    def compared_nothing(self) -> bool:
        """Whether no fast path was compared. A reference that matches its golden file does not count."""
        if self.shard:  # it may rightly be empty, or all skipped; the merge judges the whole
            return False
        live = [row for row in self.rows if not row.golden] or self.rows
        return all(row.check.verdict is Verdict.UNVERIFIED for row in live)

    @property
    def exit_code(self) -> int:
        code = worst_exit_code(row.exit_code for row in self.rows)
        return code or (Verdict.UNVERIFIED.exit_code if self.compared_nothing else 0)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The notes and, if the gate passes, what none of its checks of a model can see."""
        each = [row.check.coverage.unseen for row in self.rows if row.check.ok and row.check.coverage.unseen]
        if self.exit_code or self.shard or not each:
            return self.notes
        unseen = "; ".join(spot for spot in each[0] if all(spot in others for others in each))
        return (*self.notes, f"No check here can see: {unseen}") if unseen else self.notes

    @property
    def summary(self) -> str:
        counts = Counter(row.status for row in self.rows)
        parts = [f"{counts[status]} {status}" for status in Status if counts[status]]
        parts += ["nothing was compared"] * self.compared_nothing
        listed = ", ".join(parts) or "no case falls to it"
        if self.shard:
            outcome = "fails" if self.exit_code else "has no failure"
            return f"Shard {self.shard} {outcome}: {listed}. `graphparity merge` gives the gate's verdict"
        return f"The gate {'fails' if self.exit_code else 'passes'}: {listed}"

    def to_data(self) -> dict[str, Any]:
        verdict = next((v for v in Verdict if v.exit_code == self.exit_code), Verdict.UNVERIFIED)
        if self.shard and verdict is Verdict.PASS:  # the verdict is the gate's, and one shard cannot pass it
            verdict = Verdict.UNVERIFIED
        head = {"schema": RESULT_SCHEMA, "verdict": verdict.value} | (
            {"shard": to_data(self.shard)} if self.shard else {}
        )
        return {**head, "notes": self.notes, "checks": to_data(self.rows)}


def worst_exit_code(codes: Iterable[int]) -> int:
    seen = set(codes)
    return next((code for code in _EXIT_CODES_WORST_FIRST if code in seen), 0)


def gate_rows(name: str, checks: Sequence[Check], known: KnownFailure | None = None) -> list[GateRow]:
    """The rows for one mode's check and its twin. A known failure may show in either of them."""
    if known is None or (checks[0].unavailable and known.deviation(checks)):
        return [GateRow(name, check, Status(check.verdict.value)) for check in checks]
    if all(check.ok for check in checks):
        remark = f"it passes now; remove its known_failure ({known.reason})"
        return [GateRow(name, checks[0], Status.FIXED, remark=remark), *gate_rows(name, checks[1:])]
    status, remark = Status.KNOWN, known.reason
    if deviation := known.deviation(checks):
        status, remark = Status.DEVIANT, f"not the known failure ({known.reason}): {deviation}"
    return [
        GateRow(name, check, Status.PASS)
        if check.ok
        else GateRow(name, check, status, False, remark, 0 if known.max_error else check.largest_excess)
        for check in checks
    ]
