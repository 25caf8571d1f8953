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


def _twice(workload: Workload, guide: Guide) -> Arranged:
    """Each prompt first fills the cache, for two steps: transformers caches nothing of a shorter request."""
    both = (each for own in workload.requests for each in (replace(own, steps=min(2, own.steps)), own))
    numbers = [number for number in range(len(workload.requests)) for _ in range(2)]
    return Arranged(
        one_at_a_time(Workload((Batch(tuple(both)),))),
        guide.only(numbers),
        lambda trace: trace.only(range(1, len(numbers), 2)),
    )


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
            _twice,
            lambda path, step: Event.HIT in path.events,
            "no prefix was hit; give prompts that are longer than a block, and leave the prefix cache on",
            prefix_cache=True,
        ),
    )
}
