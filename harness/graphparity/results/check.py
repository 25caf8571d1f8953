"""A check: the verdict on one mode, with its findings, measurements and coverage."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from enum import StrEnum
from typing import Any

from graphparity.base.judgement import Code, Doubt, Finding, Judgement, Noise, StepTable, Tally, doubting
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun
from graphparity.mode import Mode
from graphparity.results.rerun import rerun_command

USAGE_EXIT_CODE = 2


class Verdict(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    UNVERIFIED = "unverified"

    @property
    def exit_code(self) -> int:
        return {Verdict.PASS: 0, Verdict.MISMATCH: 1, Verdict.UNVERIFIED: 3}[self]

    @staticmethod
    def worst(verdicts: Iterable["Verdict"]) -> "Verdict":
        """Mismatch outranks unverified, which outranks pass. No verdict at all is not a pass."""
        seen = set(verdicts)
        if Verdict.MISMATCH in seen:
            return Verdict.MISMATCH
        return Verdict.PASS if seen == {Verdict.PASS} else Verdict.UNVERIFIED


@dataclass(frozen=True)
class Coverage:
    reached: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()  # the weightiest first
    unseen: tuple[str, ...] = ()  # kinds of fault that no workload shows this check, and how to try each


@dataclass(frozen=True)
class Subject:
    """What a check is of."""

    model: str
    mode: str
    dtype: str
    _: KW_ONLY
    engine: str = ""
    twin_of: str | None = None  # the half-precision dtype whose float32 twin this is
    relation: str = ""  # in which one side was compared with itself
    golden: bool = False  # compared with a golden file, not with a live reference
    likely_cause: str = ""  # of a regression: what changed since that file was written
    reused_baseline: bool = False  # its reference was kept from an earlier run
    rerun: str = ""
    workload_digest: str | None = None
    case: Case | None = None
    workload: Workload | None = None


@dataclass(frozen=True)
class Check(Subject):
    """The result of comparing one mode with its reference."""

    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    reasons: tuple[str, ...] = ()  # why it is unverified
    codes: tuple[str, ...] = ()  # the kinds of those reasons, and of what it cannot see
    unavailable: bool = False  # unverified because this machine lacks a device or package
    output: str = ""  # the end of a failed worker's output
    notes: tuple[str, ...] = ()
    tally: Tally = field(default_factory=Tally)
    noise: Noise | None = None
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    coverage: Coverage = Coverage()
    provenance: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    steps: StepTable | None = None
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # of scored rollouts

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def largest_error(self) -> float:
        """In nats, or in an op's own unit. Other findings measure in noises or in shares."""
        own = (
            x for x in self.findings if x.tensor or x.kind.endswith(("logprob", "distribution", "vocabulary"))
        )
        return max((each.error for each in own if each.error and math.isfinite(each.error)), default=0.0)

    @property
    def largest_excess(self) -> float:
        """The most times that a finding's error is its limit."""
        ratios = (each.error / each.limit for each in self.findings if each.error and each.limit)
        return max(filter(math.isfinite, ratios), default=0.0)

    @property
    def numbers_differ(self) -> bool:
        """Whether it has a finding other than a wrong golden answer, which is the reference's alone."""
        return any(finding.kind != "golden-answer" for finding in self.findings)


@dataclass(frozen=True)
class OpenCheck(Subject):
    """A check to which judges may still add. It has no verdict until it is closed."""

    judgement: Judgement = field(default_factory=Judgement)

    def __add__(self, judgement: Judgement) -> "OpenCheck":
        return replace(self, judgement=self.judgement + judgement)

    def headed_by(self, judgement: Judgement) -> "OpenCheck":
        """Add a judgement whose findings and remarks are to be read first."""
        return replace(self, judgement=judgement + self.judgement)

    def not_run(self, failure: CouldNotRun) -> "OpenCheck":
        return self + Judgement.not_run(failure)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.judgement.findings

    @property
    def compared_steps(self) -> bool:
        return bool(self.judgement.tally and self.judgement.tally.steps)

    def close(self) -> Check:
        """The one place where a check gets its verdict. A mismatch needs no evidence, so findings lead."""
        said = self.judgement
        doubts, unseen = (
            [x for x in each if x.code not in said.settles] for each in (said.doubts, said.unseen)
        )
        if (firm := [doubt for doubt in doubts if doubt.code is not Code.WAIVABLE]) or said.findings:
            doubts = firm  # a waiver is offered only where it would help
        if said.tally is None and not (doubts or said.findings):
            doubts = [Doubt(Code.TOO_LITTLE, "nothing was compared")]
        return Check(
            **{each.name: getattr(self, each.name) for each in fields(Subject)},
            **{name: getattr(said, name) for name in ("noise", "evidence", "provenance", "steps", "figures")},
            verdict=Verdict.MISMATCH if said.findings else Verdict.UNVERIFIED if doubts else Verdict.PASS,
            findings=said.findings,
            reasons=tuple(doubt.text for doubt in doubts),
            codes=tuple(dict.fromkeys(str(each.code) for each in (*doubts, *unseen))),
            unavailable=any(doubt.code is Code.UNAVAILABLE for doubt in doubts),
            output=next((doubt.output for doubt in doubts if doubt.output), ""),
            notes=said.notes,
            tally=said.tally or Tally(),
            coverage=Coverage(said.reached, said.missed, tuple(spot.text for spot in unseen)),
            seconds=round(said.seconds, 2),
        )


def open_check(case: Case, mode: Mode) -> OpenCheck:
    alone = replace(case, modes=(mode,)) if mode != case.reference else case
    engine = engine_of(mode)
    dtype = case.dtype if engine is None or engine.follows_dtype else ""
    return OpenCheck(case.model, str(mode), dtype, engine=mode.engine, case=alone, rerun=rerun_command(alone))


def unverified(subject: str, *reasons: str) -> Check:
    """Stands for the part of a run that is missing."""
    return OpenCheck(subject, "", "", Judgement(doubts=doubting(Code.NOT_RUN, *reasons))).close()
