"""The data of an audit: the changes that it injects, and the outcome of each."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from graphparity.base.check import Check, Finding, Verdict
from graphparity.base.part import Stage
from graphparity.base.result import SCHEMA
from graphparity.base.schema import fields_to_data


@dataclass(frozen=True)
class Change:
    """An entry of the fault library: a fault, or a harmless change that must raise no alarm."""

    name: str
    family: str
    summary: str
    harmless: bool = False
    needs: Stage | None = None  # it cannot occur in a mode that has no such part
    half_only: bool = False  # it lives in code that float32 never runs, so the twin cannot see it
    sampled: bool = False  # it is in the sampler, which only a sampled check runs
    sizes: tuple[float, ...] = ()  # rising; the audit looks for the smallest that is caught
    size_format: str = "{:g}"


class Outcome(StrEnum):
    CAUGHT = "caught"
    MISSED = "missed"
    QUIET = "quiet"
    FALSE_ALARM = "false alarm"
    UNVERIFIED = "unverified"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Trial:
    change: Change
    measured: Outcome  # by the check that the user configured
    fixed: Outcome  # by the usual hand-written test, with its fixed tolerance
    mode: str = ""  # runs this trial again under `check`
    dtype: str = ""  # of the run that decided `measured`
    size: float | None = None
    margin: float | None = None
    finding: Finding | None = None
    reason: str = ""


@dataclass(frozen=True)
class Audit:
    clean: tuple[Check, ...]  # with nothing injected: the check, and its twin
    trials: tuple[Trial, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """`mismatch` if the check missed a fault or raised a false alarm."""
        if (clean := Verdict.worst(check.verdict for check in self.clean)) is not Verdict.PASS:
            return clean
        outcomes = {trial.measured for trial in self.trials}
        if outcomes & {Outcome.MISSED, Outcome.FALSE_ALARM}:
            return Verdict.MISMATCH
        tried = bool(outcomes - {Outcome.NOT_APPLICABLE})
        return Verdict.PASS if tried and Outcome.UNVERIFIED not in outcomes else Verdict.UNVERIFIED

    def applicable(self, harmless: bool) -> list[Trial]:
        tried = (trial for trial in self.trials if trial.measured is not Outcome.NOT_APPLICABLE)
        return [trial for trial in tried if trial.change.harmless == harmless]

    def to_data(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "verdict": self.verdict.value, **fields_to_data(self)}
