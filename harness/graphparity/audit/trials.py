"""Runs an audit: the clean check, then each change under the user's check and under the fixed rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphparity.audit.outcome import Audit, Change, Outcome, Trial
from graphparity.base import registry
from graphparity.base.case import FULL_PRECISION, Case
from graphparity.base.check import Check, Verdict
from graphparity.base.errors import UsageError, unknown
from graphparity.base.mode import Mode, parse_mode
from graphparity.base.part import Stage
from graphparity.flow.baseline import live_baselines
from graphparity.flow.memo import Memo
from graphparity.flow.run import run_case, run_check
from graphparity.flow.sampled import run_sampled
from graphparity.rule.tolerance import DEFAULT_ATOL, HAND_WRITTEN_STEPS
from graphparity.workers.worker import Progress, silent, worker_for
from graphparity.workloads.text import SHORT_PROMPTS

FIXED_RULE_PROMPTS = SHORT_PROMPTS[:4]
_catalogue: Callable[[], dict[str, Change]] = registry.FAULT_CATALOGUE


def run_audit(
    case: Case, names: Sequence[str] = (), progress: Progress = silent, memo: Memo | None = None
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
    return Audit(clean.checks, tuple(map(auditor.trial, changes)))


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
        prompts = {"prompts": FIXED_RULE_PROMPTS, "prompt_file": None, "golden_answers": None}
        rule = {
            "steps": HAND_WRITTEN_STEPS,
            "batch_size": None,
            "atol": DEFAULT_ATOL,
            "decode_atol": None,
            "top_k": Case.top_k,
            "modules": None,
            "exact": False,
            "update_weights": False,
            "sampling": None,
        }
        self._fixed = replace(case, **prompts, **rule)  # type: ignore[arg-type]

    def trial(self, change: Change) -> Trial:
        if obstacle := self._obstacle(change):
            return Trial(change, Outcome.NOT_APPLICABLE, Outcome.NOT_APPLICABLE, reason=obstacle)
        size, check = self._smallest(change) if change.sizes else (None, self._measured(change, None))
        if _never_fired(check):
            return Trial(change, Outcome.NOT_APPLICABLE, Outcome.NOT_APPLICABLE, reason="it never fired")
        return Trial(
            change,
            measured=_outcome(change, check),
            fixed=_outcome(change, self._run(self._fixed, change, size)),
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
        def progress(message: str) -> None:
            self._progress(f"{change.name}, {case.dtype}: {message}")

        mode = with_change(case.modes[0], change.name, size)
        if case.sampling:
            return run_sampled(case, mode, progress)[0]
        (baseline,) = live_baselines(case, [mode], progress, self._memo)
        return run_check(case, mode, baseline, progress, fail_fast=True, twin=case.dtype != self._case.dtype)


def _never_fired(check: Check) -> bool:
    return check.evidence.get(registry.INJECT, {}).get("fired") == 0 and not check.findings


def _outcome(change: Change, check: Check) -> Outcome:
    if check.verdict is Verdict.MISMATCH:
        return Outcome.FALSE_ALARM if change.harmless else Outcome.CAUGHT
    if not check.ok and not _never_fired(check):
        return Outcome.UNVERIFIED
    return Outcome.QUIET if change.harmless else Outcome.MISSED
