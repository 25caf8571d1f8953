"""Judges each module of a changed model on its own input."""

from collections.abc import Sequence

from graphparity.base.judgement import Code, Finding, Judgement, Tally, doubting
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.words import first_few, plural
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun
from graphparity.judges.run import Run
from graphparity.mode import Mode, Stage
from graphparity.stats.modules import Judged, ModuleReport
from graphparity.stats.noise import fixed_tolerance

MODULE_KIND = "module"
_MOST_FINDINGS, _SHOWN_NAMES = 8, 3
_UNSEEN = "small errors inside one module"


def why_not_modules(case: Case, mode: Mode) -> str | None:
    if engine_of(mode):
        return "an engine's modules cannot be watched"
    if mode.precision:
        return f"it computes in {mode.precision}, and the plain modules do not"
    if not mode.at(Stage.MODEL):
        return f"{mode.short_name} has no part that changes the model's modules"
    if mode.at(Stage.MODEL) == case.reference.at(Stage.MODEL):
        return "both sides have the same modules"
    return None


def wants_modules(case: Case, run: Run, casts: bool) -> bool:
    """By default, where rounding is coarse enough to hide a fault in one of them."""
    by_default = (casts or _is_coarse(case, run)) and not fixed_tolerance(case)
    return not why_not_modules(case, run.candidate.mode) and (
        by_default if case.modules is None else case.modules
    )


def judge_modules(run: Run) -> Judgement:
    case, report = run.case, run.modules
    if case is None or run.pairs is None or run.candidate.mode == case.reference:
        return Judgement()
    if obstacle := why_not_modules(case, run.candidate.mode):
        return Judgement(notes=(f"--modules does not apply: {obstacle}",) * bool(case.modules))
    if isinstance(report, ModuleReport):
        return _of_report(report)
    if report and case.modules:
        return Judgement.not_run(
            CouldNotRun(f"the modules could not be judged: {report.reason}", report.output)
        )
    why = report.reason if report else "drop --no-modules" * (case.modules is False and _is_coarse(case, run))
    return Judgement(unseen=doubting(Code.UNSEEN, f"{_UNSEEN} ({why})") * bool(why))


def _is_coarse(case: Case, run: Run) -> bool:
    sides = filter(None, (run.reference, run.candidate))
    return case.dtype != FULL_PRECISION or any(side.facts.precision for side in sides)


def _of_report(report: ModuleReport) -> Judgement:
    judged = (*report.wrong, *report.right)
    margin, worst = max(each.margin for each in judged), max(judged, key=lambda each: each.ratio)
    outcome = (
        f"the worst ratio to the plain module's error is {worst.ratio:.2f} ({worst.module}), "
        f"and the worst figure is {margin:.0%} of its limit"
    )
    outcome = f"wrong: {_some([each.module for each in report.wrong])}" if report.wrong else outcome
    notes = [f"{plural(len(judged), 'module')} judged, each on its own input; {outcome}"]
    notes += [f"not judged, as the model undoes their difference: {_some(report.rewritten)}"] * bool(
        report.rewritten
    )
    unshared = f"small errors in {_some(report.unjudged)} (the sides do not share them)"
    return Judgement(
        tuple(map(finding_of, report.wrong[:_MOST_FINDINGS])),
        notes=(*notes, *report.notes),
        unseen=doubting(Code.UNSEEN, unshared) * bool(report.unjudged),
        settles=(Code.COARSE_ROUNDING,),
        tally=Tally(
            margin=margin, allowances={"undone difference": len(report.rewritten)} if report.rewritten else {}
        ),
    )


def _some(names: Sequence[str]) -> str:
    return first_few(names, _SHOWN_NAMES)


def finding_of(judged: Judged) -> Finding:
    when = f"decode step {judged.step}" if judged.step else "prefill"
    off = f"{abs(judged.value):.2%} too {'large' if judged.value > 0 else 'small'}"
    detail = {
        "token": f", and {judged.value:.3g} times at this token",
        "step": f", and {judged.value:.3g} times in one step",
        "phase": "",
        "column": f", and {judged.value:.3g} times in column {judged.column}",
        "size": f", and its output is {off}",
        "scale": f", as if its attention scale were {off}",
    }[judged.clause]
    return Finding(
        MODULE_KIND,
        f"on its own input, {judged.module} has {judged.ratio:.3g} times the plain module's error{detail}",
        judged.request,
        judged.step,
        place=f"{judged.module}, worst at request {judged.request}, position {judged.position} ({when})",
        error=abs(judged.value),
        limit=judged.limit,
        module=judged.module,
    )
