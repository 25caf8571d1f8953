"""What would this check have caught? Each change of a library is injected into the real candidate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from graphparity.base import registry
from graphparity.base.judgement import Finding
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.schema import fields_to_data
from graphparity.base.words import Progress, silent, within
from graphparity.case import DEFAULTS, Case, Role, options_of
from graphparity.checks.cases import run_case
from graphparity.checks.greedy import run_check
from graphparity.checks.sampled import run_sampled
from graphparity.errors import UsageError, unknown
from graphparity.flow.baseline import live_baselines
from graphparity.flow.memo import Memo
from graphparity.mode import Mode, Stage, parse_mode
from graphparity.results.check import Check, Verdict
from graphparity.results.result import RESULT_SCHEMA
from graphparity.stats.constants import DEFAULT_ATOL, HAND_WRITTEN_STEPS
from graphparity.workers.worker import worker_for
from graphparity.workloads.text import SHORT_PROMPTS

FIXED_RULE_PROMPTS = SHORT_PROMPTS[:4]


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


class Detection(StrEnum):
    CAUGHT = "caught"
    MISSED = "missed"
    QUIET = "quiet"
    FALSE_ALARM = "false alarm"
    UNVERIFIED = "unverified"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Trial:
    change: Change
    measured: Detection  # by the check that the user configured
    fixed: Detection  # by the usual hand-written test, with its fixed tolerance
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
        if outcomes & {Detection.MISSED, Detection.FALSE_ALARM}:
            return Verdict.MISMATCH
        # Quiet on harmless changes shows nothing of whether the check can catch a fault.
        tried = self.applicable(harmless=all(trial.change.harmless for trial in self.trials))
        return Verdict.PASS if tried and Detection.UNVERIFIED not in outcomes else Verdict.UNVERIFIED

    def applicable(self, harmless: bool) -> list[Trial]:
        tried = (trial for trial in self.trials if trial.measured is not Detection.NOT_APPLICABLE)
        return [trial for trial in tried if trial.change.harmless == harmless]

    def to_data(self) -> dict[str, Any]:
        return {"schema": RESULT_SCHEMA, "verdict": self.verdict.value, **fields_to_data(self)}


_catalogue: Callable[[], dict[str, Change]] = registry.FAULT_CATALOGUE


def run_audit(
    case: Case,
    names: Sequence[str] = (),
    progress: Progress = silent,
    memo: Memo | None = None,
    with_fixed_rule: bool = True,
) -> Audit:
    """Try the named changes, or the whole library."""
    if len(case.modes) != 1:
        raise UsageError("an audit takes one mode; run it once for each")
    if engines := case.modes[0].at(Stage.ENGINE):
        raise UsageError(
            f"faults are injected in process, and {engines[0].name} is an engine; audit another mode"
        )
    changes, memo = _choose(case, names), memo or Memo()
    clean = run_case(case, progress, memo)
    if not clean.ok:  # every fault would look caught
        return Audit(clean.checks)
    auditor = _Auditor(case, [check.dtype for check in clean.checks], memo, progress)
    return Audit(clean.checks, tuple(auditor.trial(change, with_fixed_rule) for change in changes))


def with_change(mode: Mode, name: str, size: float | None = None) -> Mode:
    return Mode((*mode.parts, *parse_mode(f"{registry.INJECT}({name!r}, size={size!r})").parts))


def _choose(case: Case, names: Sequence[str]) -> list[Change]:
    with worker_for(case, "the fault library") as worker:
        library = worker.call(_catalogue)
    for name in set(names) - library.keys():
        raise unknown("fault", name, library)
    return [change for name, change in library.items() if name in names or not names]


class _Auditor:
    def __init__(self, case: Case, dtypes: list[str], memo: Memo, progress: Progress) -> None:
        self._case, self._dtypes, self._memo, self._progress = case, dtypes, memo, progress
        plain = {name: DEFAULTS[name] for role in (Role.WORKLOAD, Role.GREEDY) for name in options_of(role)}
        plain |= {"reference": case.reference, "top_k": DEFAULTS["top_k"], "sampling": None}
        plain |= {"prompts": FIXED_RULE_PROMPTS, "steps": HAND_WRITTEN_STEPS, "atol": DEFAULT_ATOL}
        self._fixed = replace(case, **plain)

    def trial(self, change: Change, with_fixed_rule: bool) -> Trial:
        if obstacle := self._obstacle(change):
            return Trial(change, Detection.NOT_APPLICABLE, Detection.NOT_APPLICABLE, reason=obstacle)
        size, check = self._smallest(change) if change.sizes else (None, self._measured(change, None))
        if _never_fired(check):
            return Trial(change, Detection.NOT_APPLICABLE, Detection.NOT_APPLICABLE, reason="it never fired")
        by_fixed_rule = self._run(self._fixed, change, size) if with_fixed_rule else None
        return Trial(
            change,
            measured=_outcome(change, check),
            fixed=_outcome(change, by_fixed_rule) if by_fixed_rule else Detection.NOT_APPLICABLE,
            mode=check.mode,
            dtype=check.dtype,
            size=size,
            margin=check.tally.margin,
            finding=next(iter(check.findings), None),
            reason="" if check.findings else next(iter(check.reasons), ""),
        )

    def _obstacle(self, change: Change) -> str | None:
        if change.sampled != bool(self._case.sampling) and not change.harmless:
            return "it needs --sampling" if change.sampled else "it is for a check without --sampling"
        if change.needs and not self._case.modes[0].at(change.needs):
            return f"the mode has no {change.needs.name.lower()} part"
        return "it needs half precision" if change.half_only and self._case.dtype == FULL_PRECISION else None

    def _measured(self, change: Change, size: float | None) -> Check:
        """Check a change in each dtype until one has a finding. The twin is likelier to, so runs first."""
        checks: list[Check] = []
        for dtype in self._dtypes[:1] if change.half_only else reversed(self._dtypes):
            checks.append(self._run(replace(self._case, dtype=dtype), change, size))
            if checks[-1].findings:
                return checks[-1]
        return max(checks, key=lambda check: (not check.ok, check.tally.margin))

    def _smallest(self, change: Change) -> tuple[float, Check]:
        """The smallest size that is caught. Tries the largest first, as only a miss runs in full."""
        sizes = reversed(change.sizes)
        best = (size := next(sizes)), self._measured(change, size)
        for size in sizes if best[1].findings else ():
            if not (check := self._measured(change, size)).findings:
                break
            best = size, check
        return best

    def _run(self, case: Case, change: Change, size: float | None) -> Check:
        progress = within(f"{change.name}, {case.dtype}", self._progress)
        mode = with_change(case.modes[0], change.name, size)
        if case.sampling:
            return run_sampled(case, mode, progress)[0].close()
        (baseline,) = live_baselines(case, [mode], progress, self._memo)
        return run_check(
            case, mode, baseline, progress, fail_fast=True, twin=case.dtype != self._case.dtype
        ).close()


def _never_fired(check: Check) -> bool:
    return check.evidence.get(registry.INJECT, {}).get("fired") == 0 and not check.findings


def _outcome(change: Change, check: Check) -> Detection:
    if check.verdict is Verdict.MISMATCH:
        return Detection.FALSE_ALARM if change.harmless else Detection.CAUGHT
    if not check.ok and not _never_fired(check):
        return Detection.UNVERIFIED
    return Detection.QUIET if change.harmless else Detection.MISSED
