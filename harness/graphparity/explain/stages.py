"""Runs `explain`'s stages in order: rerun, settings, shrink, parts, locate, reproduce, the compiler."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path

from graphparity.base.files import write_text
from graphparity.base.judgement import Finding
from graphparity.base.precisions import DTYPES
from graphparity.base.words import News, Progress, plural
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.explain.explanation import Explanation, fails_when_run, reproduction_source
from graphparity.explain.ingredient import SettingSearch, drop_parts, try_compiler_stages
from graphparity.explain.locate import locate
from graphparity.explain.rerunner import Rerunner
from graphparity.explain.shrink import Shrinker, trigger_in_words
from graphparity.explain.slip import name_slip
from graphparity.judges.casts import half_casts
from graphparity.mode import Mode, Stage
from graphparity.results.check import Check
from graphparity.results.result import Result
from graphparity.results.text import cause_lines

_RERUNS = 2
_RERUNS_IF_FLAKY = 8
_MOST_TRIES = 8
_CHANCE_OF_A_LUCKY_PASS = 0.05


def choose_check(result: Result, number: int | None = None) -> Check:
    """Check `number` (from 1), or else the first mismatch, preferring its twin, which has less noise."""
    if number is not None and not 1 <= number <= len(result.checks):
        raise UsageError(f"the result has {len(result.checks)} checks; choose one from 1 to that")
    failed = [
        check
        for check in (result.checks if number is None else result.checks[number - 1 : number])
        if check.findings
    ]
    if not failed:
        raise UsageError("there is no mismatch to explain; give the JSON of a check that exited 1")
    usable = [
        c
        for c in failed
        if c.workload and c.numbers_differ and (c.case.modes if c.case else _is_of_traces(c))
    ]
    if not usable:
        raise UsageError(
            "only a mismatch between two modes of a model can be explained; this result has none"
        )
    obstacles = [_golden_obstacle(check, result) for check in usable]
    usable = [check for check, obstacle in zip(usable, obstacles, strict=True) if not obstacle]
    if not usable:
        raise CouldNotRun(f"cannot explain this regression: {obstacles[0]}")
    same_mode = [check for check in usable if (check.model, check.mode) == (usable[0].model, usable[0].mode)]
    return max(same_mode, key=lambda check: check.twin_of is not None)


def _is_of_traces(check: Check) -> bool:
    """`compare` runs neither side, and so leaves no command to run them again."""
    return bool(check.model and check.steps and not check.rerun)


def _golden_obstacle(check: Check, result: Result) -> str | None:
    """Why today's reference, which every stage runs, cannot stand in for the check's golden file."""
    if not check.golden or check.case is None:
        return None
    # A file's reference is replayed just before its modes.
    before = [*takewhile(lambda other: other is not check, result.checks), check]
    references = [c for c in before if c.golden and c.mode == str(check.case.reference)]
    if not references or not references[-1].tally.steps:
        why = "today's reference was not compared with the golden file"
    elif references[-1].numbers_differ:
        why = "today's reference differs from the golden file too"
    else:
        return None
    why += ", and the file holds no layer's output"
    return "; ".join([why, *cause_lines(check), "undo one change at a time, and check again"])


def explain(found: Explanation, reproduction: Path, budget: float, progress: Progress) -> None:
    """Run every stage, filling `found` as it goes, so that an interrupted caller keeps what was learnt."""
    assert found.check.workload, "choose_check picks only checks that have one"
    if found.check.case is None:
        dtype = found.check.dtype if found.check.dtype in DTYPES else None
        found.slip = name_slip(
            found.check, Case.build(model=found.check.model, modes=[], dtype=dtype), progress
        )
        return
    case = asked = replace(found.check.case, golden_answers=None)
    if any(finding.module is None for finding in found.check.findings if finding.kind != "golden-answer"):
        case = replace(case, modules=False)  # the logits show it, so each of many reruns can be spared that
    casts = bool(found.check.twin_of and half_casts(found.check.evidence))
    rerunner, cut_short = Rerunner(case, budget, progress, casts), list[str]()
    with rerunner.stage("rerunning", 0.4, cut_short):
        _steadiness(found, rerunner, found.check.workload)
    if found.runs and not found.failures and not cut_short:
        return
    if found.shrunk is None:
        _keep(found, found.check.workload, found.check)
    assert found.workload and found.shrunk
    if _may_be_a_slip(found.check, rerunner.mode):
        # No oracle may have this model, as with a GGUF.
        with rerunner.stage("naming a slip", 0.5, cut_short), suppress(CouldNotRun, UsageError):
            found.slip = name_slip(found.check, rerunner.case, rerunner.progress)
    if search := SettingSearch.between(case, rerunner, found.workload):
        with rerunner.stage("searching the settings", 0.8, cut_short):
            _narrow_settings(found, search)
    with rerunner.stage("shrinking", 0.5, cut_short):
        _shrink(found, rerunner)
    mode = rerunner.mode
    with rerunner.stage("dropping parts", 0.3, cut_short):
        for mode, lesson in drop_parts(rerunner, found.workload):
            found.needed, found.ingredients = str(mode), (*found.ingredients, lesson)
        found.needed = found.needed or str(mode)
    with rerunner.stage("locating", 0.6, cut_short):
        location = locate(rerunner, found.workload, mode)
        found.module, found.place, found.layers = location.module, location.place, location.layers
    summary = [line for line in (found.trigger, found.place) if line]
    write_text(reproduction, reproduction_source(asked, found.workload, found.shrunk, summary))
    found.reproduction = str(reproduction)
    with rerunner.stage("confirming the reproduction", 1.0, cut_short):
        rerunner.progress(News(str(reproduction)))
        found.confirmed = any(fails_when_run(reproduction) for _ in range(rerunner.tries))
    with rerunner.stage("taking the compiler apart", 1.0, cut_short):
        for lesson in try_compiler_stages(rerunner, found.workload, mode):
            found.ingredients += (lesson,)
    if cut_short:
        found.stopped = f"the budget of {budget:g} s cut short: {', '.join(cut_short)}"


def _may_be_a_slip(check: Check, mode: Mode) -> bool:
    """A wrong constant shows at most steps, or in a fit. Any fault of another implementation may be one."""
    is_pooled = any(finding.request is None for finding in check.findings) and not check.tally.differing
    return bool(mode.at(Stage.ENGINE)) or is_pooled or 2 * check.tally.differing > check.tally.steps


def _steadiness(found: Explanation, rerunner: Rerunner, workload: Workload) -> None:
    """Rerun the check to learn whether the fault is flaky: it comes and goes, or moves between steps."""
    places = _places(found.check)
    while found.runs < (_RERUNS_IF_FLAKY if found.flaky else _RERUNS):
        check = rerunner.run(workload, rerunner.mode, fresh=True)
        if not check.tally.steps:
            raise CouldNotRun(f"the check cannot run again here: {check.reasons[0]}")
        found.runs, found.failures = found.runs + 1, found.failures + bool(check.findings)
        if check.findings and found.shrunk is None:
            _keep(found, workload, check)
            places = _places(check)  # another machine may have found it at other steps
        found.flaky |= _places(check) != places
    if 0 < found.failures < found.runs:
        tries = math.log(_CHANCE_OF_A_LUCKY_PASS) / math.log(1 - found.failures / found.runs)
        rerunner.tries = min(math.ceil(tries), _MOST_TRIES)


def _narrow_settings(found: Explanation, search: SettingSearch) -> None:
    for needed in chain([search.differing], search.narrow()):
        found.settings, found.needed = tuple(map(search.in_words, needed)), str(search.mode_with(needed))
        others = [name for name in search.differing if name not in needed]
        found.ingredients = (f"it still fails with the reference's {', '.join(others)}",) * bool(others)


def _places(check: Check) -> list[tuple[int | None, int | None]]:
    return [(finding.request, finding.step) for finding in check.findings]


def _shrink(found: Explanation, rerunner: Rerunner) -> None:
    def fails(workload: Workload) -> Finding | None:
        rerunner.progress(News("trying", plural(len(workload.requests), "request")))
        if not (check := rerunner.attempt(workload)).findings:
            return None
        _keep(found, workload, check)
        return check.findings[0]

    assert found.workload and found.shrunk
    Shrinker(found.workload, found.shrunk.findings[0], fails).shrink()
    found.trigger = f"the least that fails is {trigger_in_words(found.workload, found.shrunk.findings[0])}"


def _keep(found: Explanation, workload: Workload, check: Check) -> None:
    found.workload, found.shrunk = workload, check
    found.trigger = f"seen with {trigger_in_words(workload, check.findings[0])}; less may be enough"
