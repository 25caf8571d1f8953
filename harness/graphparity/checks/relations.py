"""The relations: each runs the baseline's requests in another way, which should change no number."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Code, Judgement, doubting
from graphparity.base.serving import WHOLE, Event, Serving
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import UsageError
from graphparity.judges.pairs import align
from graphparity.judges.run import Run
from graphparity.mode import Mode, Stage, Traits, parse_mode
from graphparity.runner import Facts
from graphparity.trace import Guide, Path, Trace
from graphparity.workloads.build import DEFAULT_SPECULATIVE_STEPS, Encode, build_workload, filled
from graphparity.workloads.schedules import BatchShape, RowShape
from graphparity.workloads.shapes import REACH, WIDE_BATCHES, fitted

_AROUND_A_LARGE_BLOCK = (126, 133)  # an engine's blocks may hold 128 tokens
_LONG = 300  # keys enough for an attention kernel to split them


@dataclass(frozen=True, eq=False)
class Arranged:
    workload: Workload
    guide: Guide
    restore: Callable[[Trace], Trace] = lambda trace: trace  # to the baseline's requests and steps


@dataclass(frozen=True)
class Relation:
    key: str
    sides: tuple[str, str]  # what the baseline and the other run are called
    arrange: Callable[[Workload, Guide], Arranged]
    shows: Callable[[Path, int], bool]  # whether it happened at a step, given that step's path and number
    fix: str  # if it happened at none
    chunked: bool = False
    prefix_cache: bool = False
    decodes: bool = True

    @property
    def name(self) -> str:
        return self.key.replace("-", " ")


def judge_relation(relation: Relation, run: Run) -> Judgement:
    """Its evidence: the steps at which it happened to the candidate, and not to the baseline."""
    assert run.reference
    ours, theirs = run.reference.trace, run.candidate.trace
    pairs = align(ours, theirs)
    steps = zip(pairs.reference_rows, pairs.candidate_rows, pairs.steps, strict=True)
    seen = sum(
        relation.shows(theirs.paths[b], step) and not relation.shows(ours.paths[a], 0) for a, b, step in steps
    )
    doubts = doubting(Code.NO_EVIDENCE, relation.fix) * (not seen)
    return Judgement(doubts=doubts, evidence={relation.name: {"steps": int(seen)}})


def one_at_a_time(workload: Workload) -> Workload:
    return Workload(tuple(Batch((replace(request, arrives=0),)) for request in workload.requests))


def alone(workload: Workload, guide: Guide) -> Arranged:
    return Arranged(one_at_a_time(workload), guide)


def _warm(workload: Workload, guide: Guide) -> Arranged:
    """Each request runs once to fill the cache, and then again. Its last step comes from a second turn.

    That turn's prompt holds the answer, so it can hit on generated tokens. Where routes are read there is
    none, since one request has one set of routes.
    """
    runs: list[tuple[Request, range]] = []  # with the guide's rows
    kept: list[int] = []
    for number, request in enumerate(workload.requests):
        answer, rows = guide.tokens_of(number), range(*guide.offsets[number : number + 2])
        again = [(request, rows)]
        if len(answer) > 1 and not guide.routes:
            turn = Request((*request.prompt, *answer[:-1]), 1)
            again = [(Request(request.prompt, len(rows) - 1), rows[:-1]), (turn, rows[-1:])]
        kept += range(len(runs) + 1, len(runs) + 1 + len(again))
        runs += [(request, rows), *again]
    fed = [row for _, rows in runs for row in rows]
    routes = guide.routes and guide.routes.only([n for n in range(len(workload.requests)) for _ in range(2)])
    offsets = np.cumsum([0, *(len(rows) for _, rows in runs)])

    def restore(trace: Trace) -> Trace:
        trace = replace(trace.only(kept), offsets=guide.offsets)
        paths = list(trace.paths)
        for request, last in zip(workload.requests, guide.offsets[1:] - 1, strict=True):
            if paths[last].hit > len(request.prompt):
                paths[last] = replace(paths[last], events=(*paths[last].events, str(Event.HIT_GENERATED)))
        return replace(trace, paths=tuple(paths))

    batches = one_at_a_time(Workload((Batch(tuple(request for request, _ in runs)),)))
    return Arranged(batches, Guide(offsets, guide.tokens[fed], guide.probes[fed], routes), restore)


def in_one_prefill(workload: Workload, guide: Guide) -> Arranged:
    """Each request and its answer are scored as one prompt, as a trainer would score them."""
    batches = []
    for number, request in enumerate(workload.requests):
        answer = guide.tokens_of(number)
        positions = (Request((*request.prompt, *answer[:step]), 1) for step in range(len(answer)))
        batches.append(Batch(tuple(positions), scored=True))

    def restore(trace: Trace) -> Trace:
        routes = trace.routes and trace.routes.only((guide.offsets[1:] - 1).tolist())
        return replace(trace, offsets=guide.offsets, routes=routes, forced=True)

    each_step = Guide(np.arange(len(guide.tokens) + 1), guide.tokens, guide.probes)
    return Arranged(Workload(tuple(batches)), each_step, restore)


RELATIONS = {
    relation.key: relation
    for relation in (
        Relation(
            "alone-or-batched",
            ("the run alone", "the batched run"),
            Arranged,
            lambda path, step: (path.rows or 0) > 1,
            "no step was seen to hold two requests; give several prompts, and turn a server's metrics on",
        ),
        Relation(
            "whole-or-chunked",
            ("the whole prefill", "the chunked prefill"),
            alone,
            lambda path, step: Event.LATER_CHUNK in path.events,
            "no prompt was cut; give longer prompts, or a smaller budget",
            chunked=True,
        ),
        Relation(
            "prefill-or-decode",
            ("decode", "one prefill"),
            in_one_prefill,
            lambda path, step: step > 0,
            "nothing was decoded; use 2 steps or more",
            decodes=False,
        ),
        Relation(
            "cold-or-warm-prefix",
            ("the cold run", "the warm run"),
            _warm,
            lambda path, step: Event.HIT in path.events,
            "no prefix was hit; give prompts that are longer than a block, and leave the prefix cache on",
            prefix_cache=True,
        ),
    )
}


def batched_workload(case: Case, facts: Facts, encode: Encode) -> Workload:
    """It is small, since the baseline runs each request alone."""
    draft, serving = case.reference.traits.draft_length, case.reference.traits.serving or Serving()
    traits = Traits(draft_length=draft)
    if case.prompts is not None:
        return build_workload(case, traits, facts, encode)
    steps = case.steps or (DEFAULT_SPECULATIVE_STEPS if draft else REACH[case.effort].steps)
    lengths: tuple[int, ...] = (
        3,
        serving.block + 1,
        2 * serving.block - 2,
        serving.budget + 1,
        2 * serving.budget + 7,
    )
    lengths += _AROUND_A_LARGE_BLOCK * bool(engine_of(case.reference))
    shapes = [
        BatchShape(tuple(RowShape(length, steps, period=5 * bool(draft)) for length in lengths)),
        BatchShape(tuple(RowShape(2 + row, steps, arrives=row // 3) for row in range(9))),
    ]
    if case.effort != "quick":
        shapes.append(BatchShape((RowShape(3, min(2, steps)),) * WIDE_BATCHES[0]))
        shapes.append(BatchShape((RowShape(_LONG, steps), RowShape(_LONG // 2, steps))))
    return filled(fitted(shapes, case, traits, facts), case, encode)


def baseline_mode(mode: Mode) -> Mode:
    """The mode under a scheduler that cuts and caches nothing, if it can run under one."""
    try:
        return _scheduled(mode, Serving((mode.traits.serving or Serving()).block, WHOLE, prefix_cache=False))
    except UsageError:
        return mode


def related_mode(mode: Mode, relation: Relation, workload: Workload) -> Mode:
    """Raises UsageError if the mode cannot be run in that way."""
    if not (relation.chunked or relation.prefix_cache):
        idle = () if relation.decodes else (Stage.CAPTURE, Stage.LOOP)
        return Mode(tuple(part for part in baseline_mode(mode).parts if part.stage not in idle))
    half = max(1, max(len(request.prompt) for request in workload.requests) // 2)
    own = mode.traits.serving or Serving(min(Serving.block, half))
    # A block and a half puts chunk edges both on and off the blocks.
    budget = max(min(own.budget, 3 * own.block // 2, half), mode.traits.draft_length + 1)
    return _scheduled(
        mode, Serving(own.block, budget if relation.chunked else WHOLE, None, relation.prefix_cache)
    )


def _scheduled(mode: Mode, serving: Serving) -> Mode:
    if engine := engine_of(mode):
        return Mode((engine.scheduled(serving),))
    settings = ", ".join(f"{name}={value}" for name, value in vars(serving).items())
    others = (part for part in mode.parts if part.stage is not Stage.SCHEDULE)
    return Mode((*others, *parse_mode(f"{registry.SCHEDULER}({settings})").parts))


def refusal_of(mode: Mode, relation: Relation) -> str | None:
    """Why this mode can never be run in that way."""
    try:
        related_mode(mode, relation, Workload((Batch((Request((0,) * _LONG, 1),)),)))
    except UsageError as refusal:
        return str(refusal)
    return None
