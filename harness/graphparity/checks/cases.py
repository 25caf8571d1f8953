"""Runs a case: each mode against its baseline, the cheap ones first, and then each one's twin."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from graphparity.base.judgement import Judgement
from graphparity.base.registry import TINY_PREFIX
from graphparity.base.words import Progress, silent, within
from graphparity.case import Case
from graphparity.checks.greedy import GREEDY, run_check
from graphparity.checks.sampled import run_sampled
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, first_line
from graphparity.flow.baseline import Baseline, LiveBaseline, live_baselines, opening_baseline
from graphparity.flow.memo import Memo
from graphparity.flow.preflight import require_runnable
from graphparity.flow.side import Plan
from graphparity.flow.twin import wants_twin, with_twin
from graphparity.judges.run import Judge
from graphparity.mode import Mode, Stage
from graphparity.results.check import Check, OpenCheck, open_check
from graphparity.results.result import Result
from graphparity.runner import Facts
from graphparity.workers.concurrency import side_by_side, sides_at_once

T = TypeVar("T")

_Ran = tuple[OpenCheck, Facts | None]
_HARSH = "weights with one-sided, constant and outlying rows"
_STOPPED = "it was not run, since --fail-fast stopped at a finding"


def run_case(
    case: Case,
    progress: Progress = silent,
    memo: Memo | None = None,
    plan: Plan | None = None,
    errors: dict[str, Exception] | None = None,
    announce: Callable[[Check], None] = lambda check: None,
    judges: Sequence[Judge] = GREEDY,
    close: Callable[[OpenCheck], Check] = OpenCheck.close,
) -> Result:
    """Every mode of a case against a live baseline, each followed by its twin.

    `plan` replaces the workload that would be built. With `errors`, an exception ends only the check that
    it came from, and is put there under its mode's string. `announce` gets each check once it is final.
    """
    run, asked = _CaseRun(memo or Memo(), plan, errors, judges), Memo()
    done: dict[str, list[Check]] = {}
    lock = threading.Lock()

    def settle(*checks: OpenCheck) -> None:
        closed = list(map(close, checks))
        with lock:
            for check in closed if checks[0].mode not in done else ():
                announce(check)
            done[checks[0].mode] = closed

    # Every mode is asked first, so that a typo in the last costs no finished check.
    refusals = [run.guarded(case, mode, partial(require_runnable, case, mode, asked)) for mode in case.modes]
    for refusal in filter(None, refusals):
        settle(refusal)
    for modes in _waves(case, [mode for mode in case.modes if str(mode) not in done]):
        if case.fail_fast and any(check.findings for checks in done.values() for check in checks):
            settle(open_check(case, modes[0]).not_run(CouldNotRun(_STOPPED)))
            continue
        for check, facts in run.together(
            case, modes, progress, None if wants_twin(case) or _may_quantize(case) else settle
        ):
            wanted = wants_twin(case) and not (case.fail_fast and check.findings)
            check = run.on_harsh_weights(check, facts, progress) if facts else check
            settle(*with_twin(check, facts, run.twin, progress) if facts and wanted else [check])
    return Result(tuple(check for mode in case.modes for check in done[str(mode)]))


def _waves(case: Case, modes: list[Mode]) -> list[list[Mode]]:
    """The modes that run together, the cheap ones first. A twin must not wait for a compiler."""
    cheap, costly = ([mode for mode in modes if _is_costly(mode) == wanted] for wanted in (False, True))
    if case.fail_fast:
        return [[mode] for mode in cheap + costly]
    return list(filter(None, [cheap, costly] if wants_twin(case) else [cheap + costly]))


def _may_quantize(case: Case) -> bool:
    """Whether a tiny model's even weights may hide a quantizer's edge cases."""
    rounds = case.quantization or case.reference.at(Stage.MODEL) or any(mode.precision for mode in case.modes)
    return (
        bool(rounds)
        and case.model.startswith(TINY_PREFIX)
        and "harsh=" not in case.model
        and not case.sampling
    )


def _is_costly(mode: Mode) -> bool:
    return bool(mode.at(Stage.STEP) or mode.at(Stage.ENGINE))


@dataclass(frozen=True)
class _CaseRun:
    """The arguments of `run_case` that hold for all of its checks."""

    memo: Memo
    plan: Plan | None
    errors: dict[str, Exception] | None
    judges: Sequence[Judge]

    def together(
        self,
        case: Case,
        modes: Sequence[Mode],
        progress: Progress,
        early: Callable[[OpenCheck], None] | None = None,
        twin: bool = False,
    ) -> list[_Ran]:
        """Check the modes: references first, then oracles and candidates, which may run in parallel.

        `early` gets each check as it ends. One that compared anything is returned with its model's facts.
        """

        def checked(mode: Mode, step: Callable[[], _Ran]) -> _Ran:
            ran = self.guarded(case, mode, step)
            ran = (ran, None) if isinstance(ran, OpenCheck) else ran
            if early:
                early(ran[0])
            return ran

        def against(mode: Mode, baseline: Baseline) -> _Ran:
            check = run_check(case, mode, baseline, progress, case.fail_fast, twin=twin, judges=self.judges)
            return check, baseline.reference.facts if check.compared_steps else None

        if case.sampling and not self.plan:
            return [checked(mode, partial(run_sampled, case, mode, progress)) for mode in modes]
        if case.fail_fast and (found := self._ahead(partial(self._opening, case, modes[0], progress))):
            return [(found, None)]
        started = time.monotonic()
        if self.plan:
            baselines = [LiveBaseline(case, self.plan, progress)] * len(modes)
        else:
            baselines = live_baselines(case, modes, progress, self.memo)
        distinct = list(dict.fromkeys(baselines))
        references = filter(None, [self._ahead(partial(getattr, each, "reference")) for each in distinct])
        at_once = min((sides_at_once(case, side.facts, side.workload) for side in references), default=1)
        plain = dict.fromkeys(each for each, mode in zip(baselines, modes, strict=True) if not mode.precision)
        jobs: list[Callable[[], Any]] = [
            *(partial(self._ahead, partial(getattr, each, "tolerance")) for each in plain),
            *(partial(checked, mode, partial(against, mode, baselines[at])) for at, mode in enumerate(modes)),
        ]
        ran = side_by_side(jobs, at_once)[len(plain) :]
        shared = max(
            0.0, time.monotonic() - started - sum(check.judgement.seconds for check, _ in ran)
        ) / len(ran)
        return [(check + Judgement(seconds=shared), facts) for check, facts in ran]

    def twin(self, case: Case, progress: Progress) -> OpenCheck:
        case = replace(case, modules=None) if case.modules else case  # its logits are sharp enough
        return self.together(case, case.modes, progress, twin=True)[0][0]

    def on_harsh_weights(self, check: OpenCheck, facts: Facts, progress: Progress) -> OpenCheck:
        """A short run on rough weights. It takes the check's place if it finds a fault."""
        case = check.case
        if not (case and _may_quantize(case)) or self.plan or check.findings or engine_of(case.modes[0]):
            return check
        if not (case.quantization or facts.changed_weights or case.modes[0].precision):
            return check
        short = replace(
            case, model=f"{case.model},harsh=1", effort="quick", golden_answers=None, modules=False
        )
        harsh = self.together(short, short.modes, within(_HARSH, progress))[0][0]
        if harsh.findings:
            return harsh + Judgement(notes=(f"only {_HARSH} show this; the usual ones gave no finding",))
        return check + (Judgement(reached=(_HARSH,)) if harsh.compared_steps else Judgement(missed=(_HARSH,)))

    def _opening(self, case: Case, mode: Mode, progress: Progress) -> OpenCheck | None:
        """The built workload's first batches as a check of their own, if that finds a fault."""
        if self.plan or case.prompts is not None or _is_costly(mode):
            return None
        baseline = opening_baseline(case, mode, progress, self.memo)
        check = run_check(replace(case, modules=False), mode, baseline, progress, fail_fast=True)
        whole = open_check(case, mode)
        check += Judgement(notes=("--fail-fast stopped in the workload's first batches",))
        return replace(check, case=whole.case, rerun=whole.rerun) if check.findings else None

    def guarded(self, case: Case, mode: Mode, step: Callable[[], T]) -> T | OpenCheck:
        try:
            return step()
        except CouldNotRun as failure:
            return open_check(case, mode).not_run(failure)
        except Exception as error:
            if self.errors is None:
                raise
            self.errors[str(mode)] = error
            return open_check(case, mode).not_run(CouldNotRun(first_line(error)))

    def _ahead(self, step: Callable[[], T]) -> T | None:
        """Run shared work early, ignoring failure: the baseline keeps it, and each check reports it."""
        with suppress(CouldNotRun if self.errors is None else Exception):
            return step()
        return None
