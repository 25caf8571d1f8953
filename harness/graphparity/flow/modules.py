"""Judges each module of a changed model on its own input, and adds what that finds to a check."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from graphparity.base import registry
from graphparity.base.case import FULL_PRECISION, Case
from graphparity.base.check import Check, Verdict
from graphparity.base.engine import engine_of
from graphparity.base.errors import CouldNotRun
from graphparity.base.mode import Mode
from graphparity.base.part import Stage
from graphparity.base.runner import RunSpec
from graphparity.base.text import plural
from graphparity.base.workload import Workload
from graphparity.flow.blind_spots import COARSE_ROUNDING
from graphparity.flow.side import Side
from graphparity.rule.module_report import ModuleReport, finding_of
from graphparity.rule.tolerance import fixed_tolerance
from graphparity.workers.worker import Progress, worker_for
from graphparity.workloads.sample import Sample, sample_of

_MOST_FINDINGS = 8
_SHOWN_NAMES = 3
_FAR = 1024  # a position at which a small error in an angle has grown large
_UNSEEN = "small errors inside one module"

# The first returns a recording, which only the second reads, and notes.
_record: Callable[[RunSpec, Workload, Sample, Path], tuple[Any, tuple[str, ...]]] = registry.MODULE_RECORDER
_examine: Callable[[RunSpec, Workload, Sample, Any], ModuleReport] = registry.MODULE_EXAMINER


def with_modules(check: Check, case: Case, reference: Side, candidate: Side, progress: Progress) -> Check:
    """The check with its modules judged, if the case or the precision calls for that."""
    mode = candidate.mode
    if obstacle := why_not_modules(case, mode):
        return _noting(check, f"--modules does not apply: {obstacle}") if case.modules else check
    coarse = case.dtype != FULL_PRECISION or bool(reference.facts.precision or candidate.facts.precision)
    if case.modules is False and coarse:
        return _unseen(check, f"{_UNSEEN} (drop --no-modules)")
    if not (case.modules or (case.modules is None and coarse and not fixed_tolerance(case))):
        return check
    try:
        report, notes = judge_modules(case, mode, replace(reference, facts=candidate.facts), progress)
    except CouldNotRun as failure:
        if not case.modules:
            return _unseen(check, f"{_UNSEEN} ({failure.reason})")
        reasons = (*check.reasons, f"the modules could not be judged: {failure.reason}")
        return replace(
            check, verdict=Verdict.of(check.findings, reasons), reasons=reasons, output=failure.output
        )
    return _noting(_with_report(check, report), *notes)


def why_not_modules(case: Case, mode: Mode) -> str | None:
    if engine_of(mode):
        return "an engine's modules cannot be watched"
    if not mode.at(Stage.MODEL):
        return f"{mode.short_name} has no part that changes the model's modules"
    if mode.at(Stage.MODEL) == case.reference.at(Stage.MODEL):
        return "both sides have the same modules"
    return None


def judge_modules(
    case: Case, mode: Mode, reference: Side, progress: Progress
) -> tuple[ModuleReport, tuple[str, ...]]:
    """Record the candidate's modules on a sample of the reference's steps, and examine them. Also notes.

    The plain modules get a worker of their own, since a patch may change classes and torch itself.
    """
    quick = case.effort == "quick" and case.prompts is None  # a far decode costs no far prefill here
    reach = min(_FAR, reference.facts.context) * quick
    facts = reference.facts
    sample = sample_of(reference.workload, reference.guide(), facts.weight_count, reach, facts.own_cache)
    try:
        with TemporaryDirectory(prefix="graphparity-") as folder:
            with worker_for(case, "the candidate's modules", progress) as worker:
                recording, notes = worker.call(
                    _record, RunSpec(case, mode), reference.workload, sample, Path(folder)
                )
            with worker_for(case, "the plain modules", progress) as worker:
                plain = RunSpec(case, case.reference, role="reference")
                report = worker.call(_examine, plain, reference.workload, sample, recording)
    except OSError as error:
        raise CouldNotRun(f"no temporary folder could hold the modules' inputs: {error}") from None
    if not (report.right or report.wrong):
        raise CouldNotRun("the two sides share no module")
    if left_out := [part.name for part in mode.parts if part.stage is not Stage.MODEL]:
        notes = (f"the modules were judged without {' and '.join(left_out)}", *notes)
    return report, notes


def _with_report(check: Check, report: ModuleReport) -> Check:
    found = tuple(map(finding_of, report.wrong[:_MOST_FINDINGS]))
    # The worst comes second, so that it is among the few that are printed.
    findings = (*check.findings[:1], *found[:1], *check.findings[1:], *found[1:])
    judged = (*report.wrong, *report.right)
    margin = max(each.margin for each in judged)
    unseen = tuple(spot for spot in check.coverage.unseen if spot != COARSE_ROUNDING)
    check = replace(
        check,
        verdict=Verdict.of(findings, check.reasons),
        findings=findings,
        tally=replace(check.tally, margin=max(check.tally.margin, margin)),
        coverage=replace(check.coverage, unseen=unseen),
    )
    count = f"{plural(len(judged), 'module')} judged, each on its own input"
    if report.wrong:
        check = _noting(check, f"{count}; wrong: {_some([each.module for each in report.wrong])}")
    else:
        worst = max(judged, key=lambda each: each.ratio)
        check = _noting(
            check,
            f"{count}; the worst ratio to the plain module's error is {worst.ratio:.2f} ({worst.module}), "
            f"and the worst figure is {margin:.0%} of its limit",
        )
    if report.rewritten:
        check = _noting(check, f"not judged, as the model undoes their difference: {_some(report.rewritten)}")
    if report.unjudged:
        check = _unseen(check, f"small errors in {_some(report.unjudged)} (the sides do not share them)")
    return check


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" * (len(names) > _SHOWN_NAMES)
    return ", ".join(names[:_SHOWN_NAMES]) + more


def _noting(check: Check, *notes: str) -> Check:
    return replace(check, notes=check.notes + notes)


def _unseen(check: Check, spot: str) -> Check:
    return replace(check, coverage=replace(check.coverage, unseen=(spot, *check.coverage.unseen)))
