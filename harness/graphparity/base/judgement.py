"""What a judge says: findings, doubts and measurements. Judgements add."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from graphparity.errors import CouldNotRun, Unavailable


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
    cost: dict[str, float] = field(default_factory=dict)  # of plain quantization: `kl` and `top_1`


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
    allowances: dict[str, int] = field(default_factory=dict)  # how often each one widened a limit

    def __add__(self, other: "Tally") -> "Tally":
        summed = {name: _sum(value, getattr(other, name)) for name, value in vars(self).items()}
        summed["allowances"] = dict(Counter(self.allowances) + Counter(other.allowances))
        return replace(Tally(**summed), margin=max(self.margin, other.margin))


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


class Code(StrEnum):
    """The kind of a doubt or a blind spot. Code reads this, and never a message's words."""

    NOT_RUN = "not-run"  # a side crashed, hung or refused
    UNAVAILABLE = "unavailable"  # this machine lacks a device or a package
    UNUSABLE = "unusable"  # what came back cannot be judged
    TOO_LITTLE = "too-little"  # too little of it could be compared
    WIDENED = "widened"  # near ties inside the model widened most limits
    NO_EVIDENCE = "no-evidence"  # the fast path did not produce the compared numbers
    WAIVABLE = "waivable"  # nothing shows whether it did
    UNSEEN = "unseen"
    HALF_KERNELS = "half-kernels"
    COARSE_ROUNDING = "coarse-rounding"
    NO_ROOM_FOR_TWIN = "no-room-for-twin"


@dataclass(frozen=True)
class Doubt:
    code: Code
    text: str
    output: str = ""  # the end of a failed worker's output


def doubting(code: Code, *texts: str) -> tuple[Doubt, ...]:
    return tuple(Doubt(code, text) for text in texts)


@dataclass(frozen=True)
class Judgement:
    findings: tuple[Finding, ...] = ()
    doubts: tuple[Doubt, ...] = ()  # why agreement would not be a pass
    notes: tuple[str, ...] = ()
    unseen: tuple[Doubt, ...] = ()  # kinds of fault that it could not have found; these allow a pass
    settles: tuple[Code, ...] = ()  # the doubts and blind spots of other judges that this one answers
    reached: tuple[str, ...] = ()  # triggers
    missed: tuple[str, ...] = ()
    tally: Tally | None = None  # None if it compared nothing
    noise: Noise | None = None
    steps: StepTable | None = None
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    def __add__(self, other: "Judgement") -> "Judgement":
        names = (each.name for each in dataclasses.fields(Judgement))
        return Judgement(**{name: _sum(getattr(self, name), getattr(other, name)) for name in names})

    @staticmethod
    def not_run(failure: CouldNotRun) -> "Judgement":
        code = Code.UNAVAILABLE if isinstance(failure, Unavailable) else Code.NOT_RUN
        return Judgement(doubts=(Doubt(code, failure.reason, failure.output),))


def _sum(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    return one | other if isinstance(one, dict) else one + other
