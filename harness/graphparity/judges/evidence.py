"""A pass needs proof that the fast path produced the compared numbers, and that the reference's did not."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Code, Judgement, doubting
from graphparity.base.serving import IDLE, PREFIX_CACHE, Event
from graphparity.base.workload import Workload
from graphparity.engine import PROOF, Engine, Setting, Settings, engine_of
from graphparity.judges.pairs import Pairs
from graphparity.judges.run import Run, Waiver
from graphparity.mode import Mode, Stage
from graphparity.trace import Features, Ints, Trace


def judge_evidence(run: Run) -> Judgement:
    """That each part of the mode ran in the compared steps, and that the reference ran only its own."""
    if (rows := _compared_rows(run)) is None:
        return Judgement()
    said = weigh_evidence(run.candidate.mode, run.candidate.trace, rows)
    if run.reference and run.pairs is not None and not run.reference.reused:
        strays = reference_doubts(run.reference.mode, run.reference.trace, run.pairs.reference_rows)
        said += Judgement(doubts=doubting(Code.NO_EVIDENCE, *strays))
    return said + _of_an_engine(run, run.candidate.waiver) if run.candidate.waiver else said


def judge_scheduler(run: Run) -> Judgement:
    rows = _compared_rows(run)
    if rows is None or not run.candidate.mode.at(Stage.SCHEDULE) or count_events(run.candidate.trace, rows):
        return Judgement()
    idle = "the scheduler cut, mixed and shared nothing, and no row left its first block; give more tokens"
    return Judgement(doubts=doubting(Code.NO_EVIDENCE, idle))


def _compared_rows(run: Run) -> Ints | None:
    if run.reference is None:
        return np.arange(len(run.candidate.trace.tokens))
    return None if run.pairs is None else run.pairs.candidate_rows


def _of_an_engine(run: Run, waiver: Waiver) -> Judgement:
    reference, candidate = run.reference, run.candidate
    theirs, features = engine_of(candidate.mode), candidate.trace.features
    if reference is None:  # its sampler is what is checked, and each setting that it adds needs proof too
        plain = engine_of(theirs.own_reference()) if theirs else None
        return contrast(None, features | {"its sampler": True}, waiver, _changed_settings(plain, theirs))
    engine, used = reference.facts.engine, reference.trace.features
    is_alike = engine == candidate.facts.engine
    # A stored side names no mode, and its numbers come from another day.
    ours = engine_of(run.case.reference if run.case else reference.mode) if is_alike else None
    assert run.pairs is not None
    moved = bool(reference.mode.parts) and moved_numbers(
        reference.workload, reference.trace, candidate.trace, run.pairs
    )
    # An in-process reference lists no features: its paths are its evidence.
    shares = is_alike and (used or engine != registry.IN_PROCESS_ENGINE)
    return contrast(used if shares else None, features, waiver, _changed_settings(ours, theirs), moved)


def _changed_settings(reference: Engine | None, candidate: Engine | None) -> list[Setting]:
    return changed_settings(*(each.compared_settings() if each else None for each in (reference, candidate)))


def weigh_evidence(mode: Mode, trace: Trace, rows: Ints) -> Judgement:
    """Count each part's steps. Doubt one that never ran, or skipped a step without declaring that."""
    paths = Counter(trace.paths[row] for row in rows)
    by_part, doubts = {name: dict(counts) for name, counts in trace.counts.items()}, list(trace.doubts)
    for part in mode.parts:
        label = str(part)
        ran = sum(count for path, count in paths.items() if label in path.ran)
        excused = sum(
            count for path, count in paths.items() if label in path.excused and label not in path.ran
        )
        by_part[part.name] = {"steps": ran, **by_part.get(part.name, {})}
        if (part.traits.serving or part.stage is Stage.ENGINE) and (events := count_events(trace, rows)):
            by_part[part.name]["events"] = events
        if ran == 0:
            doubts.append(f"{label} never ran: it produced none of the {len(rows)} compared steps")
        elif (missed := len(rows) - ran - excused) > 0:
            doubts.append(f"{label} fell back to eager for {missed} of the {len(rows)} compared steps")
    return Judgement(doubts=doubting(Code.NO_EVIDENCE, *doubts), evidence=by_part)


def count_events(trace: Trace, rows: Ints) -> dict[str, int]:
    """How often each of a scheduler's events stands behind one of these steps."""
    seen = Counter(event for row in rows for event in trace.paths[row].events)
    return {str(event): seen[event] for event in Event if seen[event]}


def reference_doubts(mode: Mode, trace: Trace, rows: Ints) -> tuple[str, ...]:
    """Reasons to doubt that the reference ran its own mode and nothing else."""
    strays = {label for row in rows for label in trace.paths[row].ran} - set(map(str, mode.parts))
    doubts = [doubt.text for doubt in weigh_evidence(mode, trace, rows).doubts]
    doubts += [f"it used {label}" for label in sorted(strays)]
    return tuple(f"in the reference, {doubt}" for doubt in doubts)


def contrast(
    reference: Features | None,
    candidate: Features,
    waiver: Waiver,
    changed: Sequence[Setting] = (),
    numbers_moved: bool | None = False,
) -> Judgement:
    """What the candidate used and the reference did not. `reference` is None if it is another engine.

    `changed` are the settings in which the sides differ. Each needs a feature of its own, unless it is the
    only one: then nothing else explains another feature, or other numbers.
    """
    shown = {
        name: name if value is True else f"{name} {value}"
        for name, value in candidate.items()
        if _sets_apart(name, value, reference)
    }
    notes = [f"only the candidate used: {', '.join(shown.values())}"] if shown else []
    backwards = [
        name for name, value in (reference or {}).items() if _is_used(value) and candidate.get(name) is False
    ]
    unproved = [one.name for one in changed if one.needs_proof and not _is_shown(one, shown, candidate)]
    alone = reference is not None and len(changed) == 1
    by_numbers = alone and changed[0].needs_proof and numbers_moved and not (shown or backwards)
    if by_numbers:
        notes.append(f"{changed[0].name} changed the numbers, and the sides differ in nothing else")
    if waiver.given:
        notes.append("evidence was waived: this verdict does not show that the fast path ran")
    for name in (name for name, value in candidate.items() if value == IDLE):
        asked = any(name in one.shown_by and one.needs_proof and not one.turns_off for one in changed)
        if (reference or {}).get(name, not asked) is False:
            idle = f"{name} is on in the candidate alone, and was never used"
            return Judgement(
                doubts=doubting(Code.WAIVABLE, f"{idle}; drop --prompts, or give long ones that repeat"),
                notes=tuple(notes),
            )
    proved = any(name.startswith(PROOF) for name in shown)
    if waiver.given or by_numbers or proved or (shown and (alone or not unproved)):
        return Judgement(notes=tuple(notes))
    lack, fix = "the candidate took a fast path", waiver.how
    if backwards and not shown:
        fix = f"only the reference used {backwards[0]}, so swap the sides"
    elif unproved:
        lack = f"{' or '.join(unproved)} took effect"
        if not alone:
            fix = f"check it against a reference that differs in nothing else, or {fix}"
        elif numbers_moved is None:
            fix = f"use a batch size of 1, so that other numbers can show it, or {fix}"
    return Judgement(
        doubts=doubting(Code.WAIVABLE, f"there is no evidence that {lack}; {fix}"), notes=tuple(notes)
    )


def _is_used(value: bool | str) -> bool:
    return value not in (False, "", IDLE)


def _sets_apart(name: str, value: bool | str, reference: Features | None) -> bool:
    if not _is_used(value):
        return False
    if reference is None:
        return value != "auto"  # a default that the engine chose nothing by
    if name == PREFIX_CACHE and reference.get(name) == IDLE:  # a hit can hang on which request came first
        return False
    return reference.get(name, value) != value


def _is_shown(setting: Setting, shown: Container[str], candidate: Features) -> bool:
    return any(
        name in shown or (setting.turns_off and candidate.get(name) is False) for name in setting.shown_by
    )


def changed_settings(reference: Settings | None, candidate: Settings | None) -> list[Setting]:
    """The settings in which two sides differ. A side whose settings are unknown is None."""
    if candidate is None:
        return []
    if reference is None:
        return [*candidate.values(), Setting("the reference's own settings", None, needs_proof=False)]
    return [
        # A reference's switch that is off is proved only by the candidate's using that feature.
        candidate.get(key) or replace(reference[key], turns_off=not reference[key].turns_off)
        for key in candidate | reference
        if key not in reference or key not in candidate or reference[key].value != candidate[key].value
    ]


def moved_numbers(workload: Workload, reference: Trace, candidate: Trace, pairs: Pairs) -> bool | None:
    """Whether every request that ran alone has other numbers. None if there is no such request.

    An engine batches concurrent requests as they happen to arrive, and that by itself moves their numbers.
    """
    alone = [numbers[0] for numbers, batch in workload.numbered() if len(batch.requests) == 1]
    if not alone:
        return None
    width = min(reference.top_logprobs.shape[1], candidate.top_logprobs.shape[1])
    ours, theirs = reference.top_logprobs[pairs.reference_rows], candidate.top_logprobs[pairs.candidate_rows]
    moved = ((ours[:, :width] != theirs[:, :width]) & ~np.isnan(theirs[:, :width])).any(axis=1)
    return set(alone) <= set(pairs.requests[moved].tolist())
