"""A check: the verdict on one mode, with its findings, measurements and coverage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from graphparity.base.case import Case
from graphparity.base.errors import CouldNotRun, Unavailable
from graphparity.base.workload import Workload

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
        """The verdict of any kind of check. A mismatch needs no evidence, so findings outrank doubts."""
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
    module: str | None = None  # the dotted name of a module that was judged on its own input
    schedule: str = ""  # what a scheduler made of its step


@dataclass(frozen=True)
class Level:
    """One statistic, pooled over a workload."""

    rms: float
    worst: float


@dataclass(frozen=True)
class Fit:
    """What rounding alone gives when it is fitted along one likely error."""

    low: float  # right results fit from here to `high`, in units of that error, give or take their scatter
    high: float
    scatter: float  # as a multiple of what independent errors of each step's noise would give


@dataclass(frozen=True)
class Noise:
    """How far rounding alone moves the reference, in nats."""

    source: str
    precision: str  # the row of the tolerance table that applies
    steps: int
    levels: dict[str, Level]  # by statistic
    runs: int = 1  # of the reference; with more than one, each step has a noise of its own
    fits: dict[str, Fit] = field(default_factory=dict)  # by likely error


@dataclass(frozen=True)
class Tally:
    """Counts of what was compared and what differed, and the worst error relative to its limit."""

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
    top_k: int | None = None  # how many of each step's tokens were compared
    median_limit: float | None = None  # where each step has its own; `sensitivity` is then the worst step's
    smallest_fits: dict[str, float] = field(default_factory=dict)  # the relative errors that each would find
    rerouted: int = 0  # requests in which a token took other experts than in the reference, at a near tie
    uncompared: int = 0  # the steps after those, where no oracle could follow
    draws: int = 0  # under sampling: the steps that had a choice among tokens that no rounding could cut
    smallest_temperature: float | None = None  # a relative error in it that 9 checks in 10 would find


@dataclass(frozen=True)
class Coverage:
    reached: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()  # the weightiest first
    unseen: tuple[str, ...] = ()  # kinds of fault that no workload shows this check, and how to try each


@dataclass(frozen=True)
class Top:
    emitted: int
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class StepTokens:
    request: int
    step: int
    reference: Top
    candidate: Top


@dataclass(frozen=True)
class StepTable:
    """Per-step data for a report: each step's error over its limit, and both sides' top tokens."""

    ratios: tuple[tuple[float, ...], ...]  # by request, then compared step; above 1 fails
    tokens: tuple[StepTokens, ...]
    texts: dict[str, str]  # by token id
    prompts: tuple[str, ...] = ()  # by request; empty where the reference could not decode them


@dataclass(frozen=True)
class Check:
    """The result of comparing one mode with its reference."""

    model: str
    mode: str
    dtype: str
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    reasons: tuple[str, ...] = ()  # why it is unverified
    unavailable: bool = False  # unverified because this machine lacks a device or package
    output: str = ""  # the end of a failed worker's output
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
    golden: bool = False  # compared with a golden file, not with a live reference
    likely_cause: str = ""  # of a regression: what changed since that file was written
    relation: str = ""  # in which one side was compared with itself
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # of scored rollouts
    reused_baseline: bool = False  # its reference was kept from an earlier run

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def numbers_differ(self) -> bool:
        """Whether it has a finding other than a wrong golden answer, which is the reference's alone."""
        return any(finding.kind != "golden-answer" for finding in self.findings)

    def not_run(self, failure: CouldNotRun) -> "Check":
        """A copy of this check, marked `unverified` because a side could not run."""
        return replace(
            self,
            verdict=Verdict.UNVERIFIED,
            reasons=(failure.reason,),
            output=failure.output,
            unavailable=isinstance(failure, Unavailable),
        )
