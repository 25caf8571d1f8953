"""Whether conversations, adapters and images were really tested, and which of them were not asked for."""

from collections import defaultdict

import numpy as np

from graphparity.base.inputs import ADAPTERS, IMAGES
from graphparity.base.judgement import Code, Judgement, doubting
from graphparity.base.serving import Event
from graphparity.judges.run import Run, Side
from graphparity.stats.constants import LEAST_INPUT_EFFECT
from graphparity.trace import Floats

_KEPT_CACHE = "a second turn on a kept cache"


def judge_inputs(run: Run) -> Judgement:
    assert run.reference and run.pairs is not None
    side, pairs, workload = run.candidate, run.pairs, run.reference.workload
    opened = pairs.steps == 0
    starts = zip(pairs.requests[opened].tolist(), pairs.candidate_rows[opened].tolist(), strict=True)
    turns = [side.trace.paths[row] for number, row in starts if workload.requests[number].inputs.conversation]
    goals = {_KEPT_CACHE: any(path.hit or Event.HIT in path.events for path in turns)}
    if workload.adapters:
        mixes = ({request.inputs.adapter for request in batch.requests} for batch in workload.batches)
        goals["rows with other adapters in one batch"] = any(len(mix) > 1 for mix in mixes)
    if workload.images:
        goals["two images in one request"] = any(len(r.inputs.images) > 1 for r in workload.requests)
    unseen = {
        "second turns on a kept cache": not goals[_KEPT_CACHE],
        "images" + " (--images)" * (IMAGES in side.facts.abilities): not workload.images
        and (side.facts.has_vision or run.reference.facts.has_vision),
        "LoRA adapters (--adapters 3)": ADAPTERS in side.facts.abilities and not workload.adapters,
        "sampling, penalties and seeds (--sampling)": side.facts.samples,
    }
    return Judgement(
        doubts=doubting(Code.NO_EVIDENCE, *_idle(run.reference)),
        unseen=doubting(Code.UNSEEN, *(words for words, holds in unseen.items() if holds)),
        reached=tuple(name for name in goals if goals[name]),
        missed=tuple(name for name in goals if not goals[name]),
    )


def _idle(reference: Side) -> list[str]:
    """Two sides that both ignore an input agree. So one prompt must give other numbers with other inputs."""
    trace, seen = reference.trace, defaultdict[tuple[str, object], dict[object, Floats]](dict)
    for number, request in enumerate(reference.workload.requests):
        first = trace.top_logprobs[trace.offsets[number]]
        adapter, images = request.inputs.key
        seen[ADAPTERS, (request.prompt, images)][adapter] = first
        seen[IMAGES, (request.prompt, adapter)][images] = first
    spreads = [
        (kind, np.ptp(list(own.values()), axis=0).max()) for (kind, _), own in seen.items() if len(own) > 1
    ]
    varied = {kind for kind, _ in spreads}
    moved = {kind for kind, by in spreads if not by <= LEAST_INPUT_EFFECT}
    return [
        f"the {kind} change none of the reference's numbers, so they test nothing"
        for kind in sorted(varied - moved)
    ]
