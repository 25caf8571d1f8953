"""What a check found. Every report is drawn from a Result alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from graphparity.case import Case
from graphparity.errors import ParityError
from graphparity.schema import fields_to_data, to_data
from graphparity.step_table import StepTable
from graphparity.workloads.workload import Workload

SCHEMA = 1
USAGE_EXIT_CODE = 2


class Verdict(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    UNVERIFIED = "unverified"

    @property
    def exit_code(self) -> int:
        return {Verdict.PASS: 0, Verdict.MISMATCH: 1, Verdict.UNVERIFIED: 3}[self]

    @staticmethod
    def of(findings: Sequence["Finding"], reasons: Sequence[str] = ()) -> "Verdict":
        """For every kind of check. A mismatch needs no evidence, so findings outrank reasons for doubt."""
        return Verdict.MISMATCH if findings else Verdict.UNVERIFIED if reasons else Verdict.PASS

    @staticmethod
    def worst(verdicts: Iterable["Verdict"]) -> "Verdict":
        """Mismatch outranks unverified, which outranks pass. No verdict at all is not a pass."""
        seen = set(verdicts)
        if Verdict.MISMATCH in seen:
            return Verdict.MISMATCH
        return Verdict.PASS if seen == {Verdict.PASS} else Verdict.UNVERIFIED


@dataclass(frozen=True)
class Finding:
    """One difference, and where it is: a request and step, or a tensor and index."""

    kind: str
    message: str
    request: int | None = None
    step: int | None = None
    tensor: str | None = None
    index: tuple[int, ...] | None = None
    place: str = ""  # the same in words
    error: float | None = None
    limit: float | None = None
    count: int | None = None  # how many of the tensor's elements differ
    expected: str | None = None  # both values at the index, as text, which holds any integer exactly
    actual: str | None = None


@dataclass(frozen=True)
class Level:
    """One statistic, pooled over a workload."""

    rms: float
    worst: float


@dataclass(frozen=True)
class Noise:
    """How far rounding alone moves the reference, in nats."""

    source: str
    precision: str  # the row of the tolerance table that applies
    steps: int
    levels: dict[str, Level]  # by statistic


@dataclass(frozen=True)
class Tally:
    """How much was compared, and how it went."""

    requests: int = 0
    steps: int = 0
    differing: int = 0
    differing_padded: int = 0
    ties: int = 0
    prefill_ties: int = 0
    jumpy: int = 0  # steps that were allowed the effect of a near-tied choice inside the model
    margin: float = 0.0  # the largest error over its limit; above 1 fails
    sensitivity: float | None = None  # an error this large in one log-probability is a finding
    tensors: int = 0  # an op check has these in place of requests and steps
    elements: int = 0


@dataclass(frozen=True)
class Coverage:
    reached: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    """One mode against its reference."""

    model: str
    mode: str
    dtype: str
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    reasons: tuple[str, ...] = ()  # why it is unverified
    unavailable: bool = False  # unverified because this machine lacks a device or package
    output: str = ""  # a failed worker's last words
    notes: tuple[str, ...] = ()
    engine: str = ""
    twin_of: str | None = None  # the half-precision dtype whose float32 twin this is
    tally: Tally = Tally()
    noise: Noise | None = None
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    coverage: Coverage = Coverage()
    provenance: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    rerun: str = ""
    workload_digest: str | None = None
    case: Case | None = None
    workload: Workload | None = None
    steps: StepTable | None = None

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS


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
        """`assert check(...)` must not pass on a mismatch."""
        return self.ok

    def __repr__(self) -> str:
        from graphparity.reports.text import render  # reports import this module

        return render(self)
