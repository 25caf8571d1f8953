"""The relations: each runs the baseline's requests in another way, which should change no number."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.serving import Event
from graphparity.base.trace import Guide, Path, Trace
from graphparity.base.workload import Batch, Request, Workload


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
