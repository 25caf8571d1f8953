"""Runs one cell through the usual check, on a short workload, and says what kind of outcome that is."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

from graphparity.base.inputs import CONVERSATIONS
from graphparity.base.judgement import Code
from graphparity.base.words import silent
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.checks.cases import run_case
from graphparity.checks.greedy import run_check
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, Unavailable, UsageError, WrongReference
from graphparity.flow.baseline import LiveBaseline, live_baselines
from graphparity.flow.memo import Memo
from graphparity.mode import Traits
from graphparity.results.check import Check
from graphparity.runner import Facts
from graphparity.workloads.build import Encode, filled, with_asked_inputs
from graphparity.workloads.schedules import BatchShape, RowShape
from graphparity.workloads.shapes import fitted

ALONE, BATCHED, PADDED = "one request alone", "a batch", "a padded row"
_WIDEST_WINDOW = 256


class CellOutcome(StrEnum):
    AGREED = "agreed"
    UNPROVED = "agreed without proof"  # that its fast path ran
    WRONG = "wrong numbers"
    WRONG_REFERENCE = "wrong reference"
    LOSSY = "lossy by design"
    CRASHED = "crashed"
    REFUSED = "refused"


@dataclass(frozen=True)
class Sighting:
    outcome: CellOutcome
    reason: str = ""
    triggers: tuple[str, ...] = ()  # what the wrong requests have in common, for each kind of them
    family: str = ""  # of the model


@dataclass(frozen=True)
class Screened:
    sighting: Sighting
    check: Check | None = None
    workload: Workload | None = None
    requests: tuple[int, ...] = ()  # for each trigger, a request that has it


def screen(case: Case, memo: Memo, full: bool = False) -> Screened:
    """A `full` one has the default workload. So has any mode whose start costs more than its run."""
    (mode,), case = case.modes, replace(case, twin=False, modules=False)
    engine = engine_of(mode)
    try:
        if case.sampling:
            return _of_check(run_case(replace(case, effort="quick"), memo=memo).checks[0], None)
        if full or not (engine and engine.preloads):
            baseline = live_baselines(case if full else replace(case, effort="quick"), [mode], silent, memo)[
                0
            ]
        else:
            baseline = LiveBaseline(replace(case, cache=False), partial(_plan, case), silent, memo, "screen")
        try:
            baseline.tolerance  # noqa: B018 - a wrong reference is found here
        except WrongReference as wrong:
            side = baseline.reference
            trigger = trigger_of(side.workload, side.facts, wrong.request, wrong.step)
            sighting = Sighting(CellOutcome.WRONG_REFERENCE, wrong.reason, (trigger,), family_of(side.facts))
            return Screened(sighting, None, side.workload, (wrong.request,))
        return _of_check(run_check(case, mode, baseline, silent).close(), baseline.reference.facts)
    except (UsageError, Unavailable) as refusal:
        return Screened(Sighting(CellOutcome.REFUSED, str(refusal)))
    except CouldNotRun as failure:
        return Screened(Sighting(CellOutcome.CRASHED, failure.reason))


def _plan(case: Case, facts: Facts, encode: Encode) -> tuple[Workload, None]:
    """One batch for each trigger. A prompt that repeats gives a speculator something to propose."""
    window = min((each for each in facts.windows if each <= _WIDEST_WINDOW), default=20)
    rows = [
        [RowShape(13, 5, period=4)],
        [RowShape(9, 2), RowShape(9, 2)],
        [RowShape(5, case.steps or 3), RowShape(20, case.steps or 3, shared=20), RowShape(1, 2)],
        [RowShape(window - 3, 7, period=5)],
        [RowShape(window + 21, 3, shared=window + 18), RowShape(window + 6, 3, shared=window + 3)],
    ]
    if CONVERSATIONS in facts.abilities:
        # The last is the longest, or a cache that kept its length would crash, and hide all else.
        rows += [[RowShape(length, 2, conversation=number)] for length, number in ((7, 1), (15, 1), (23, 2))]
    shapes = fitted([BatchShape(tuple(each)) for each in rows], case, Traits(), facts)
    return with_asked_inputs(filled(shapes, case, encode), case, Traits(), facts, encode), None


def _of_check(check: Check, facts: Facts | None) -> Screened:
    assert check.case
    if not check.findings:
        outcome = CellOutcome.REFUSED if check.unavailable else CellOutcome.CRASHED
        if check.tally.steps and Code.NOT_RUN not in check.codes:
            outcome = CellOutcome.AGREED if check.ok else CellOutcome.UNPROVED
        return Screened(Sighting(outcome, "; ".join(check.reasons[:1])), check)
    found = {"sampling settings": 0}
    if facts and check.workload:
        placed = [each for each in check.findings if each.request is not None and each.kind != "drift"]
        found = {
            trigger_of(check.workload, facts, x.request or 0, x.step or 0): x.request or 0
            for x in placed[::-1]
        }
        # It drafts by chance.
        if check.case.modes[0].traits.draft_length and found.keys() & {BATCHED, PADDED}:
            found = {ALONE: found.get(BATCHED, found.get(PADDED, 0))} | found
        # A fault that a simpler trigger shows is seen under the others too.
        simplest = next((each for each in (ALONE, BATCHED) if each in found), None)
        implied = set(found) if simplest == ALONE else {PADDED} if simplest else set()
        found = {name: at for name, at in found.items() if name == simplest or name not in implied} or {
            ALONE: 0
        }
    is_lossy = any(part.is_lossy for part in check.case.modes[0].parts)
    outcome = CellOutcome.LOSSY if is_lossy else CellOutcome.WRONG
    family = family_of(facts) if facts else "some models"
    sighting = Sighting(outcome, check.findings[0].message, tuple(found), family)
    return Screened(sighting, check, check.workload, tuple(found.values()))


def trigger_of(workload: Workload, facts: Facts, number: int, step: int) -> str:
    request, batch = workload.requests[number], workload.batch_of(number)
    earlier = {each.inputs.conversation for each in workload.requests[:number]} - {0}
    kinds = {
        "a second turn": request.inputs.conversation in earlier,
        "a new conversation on a used cache": request.inputs.conversation and earlier,
        "an image": request.inputs.images,
        "an adapter in its batch": any(each.inputs.adapter for each in batch.requests),
        "positions past a window": any(len(request.prompt) + step > window for window in facts.windows),
        PADDED: len(request.prompt) < batch.width,
        BATCHED: len(batch.requests) > 1,
    }
    return next((name for name, holds in kinds.items() if holds), ALONE)


def family_of(facts: Facts) -> str:
    kind = "recurrent" if facts.recurrent else "windowed" if facts.windows else "full-attention"
    return f"{kind} models"
