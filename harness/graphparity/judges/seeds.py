"""A seeded request must repeat, whatever its batch. Rounding may still tip a draw now and then."""

import numpy as np

from graphparity.base.judgement import Code, Finding, Judgement, doubting
from graphparity.base.workload import Request
from graphparity.judges.pairs import with_place
from graphparity.judges.run import Run
from graphparity.stats import constants
from graphparity.stats.limit import most_events


def judge_seeds(run: Run) -> Judgement:
    """Each repeat is compared with its first run, up to its first other token."""
    workload, trace = run.candidate.workload, run.candidate.trace
    if run.draws is None:
        return Judgement()
    firsts: dict[Request, int] = {}
    chances, parted = [], []
    for number, request in enumerate(workload.requests):
        is_unread = trace.left_out is not None and trace.left_out[trace.span(number)].any()
        if not request.sampling or request.sampling.seed is None or is_unread:
            continue
        if (first := firsts.setdefault(request, number)) != number:
            flips = np.flatnonzero(trace.tokens[trace.span(first)] != trace.tokens[trace.span(number)])[:1]
            noise = run.draws["noise"][trace.span(number)][: flips[0] + 1 if len(flips) else None]
            chances += np.minimum(constants.SEED_TIPPING * noise, 1).tolist()
            parted += [(number, int(step), first) for step in flips]
    if not chances:
        return Judgement()
    limit = most_events(sum(chances), constants.SEED_RISK * constants.RUN_RISK)
    if len(parted) > limit:
        number, step, first = parted[0]
        message = (
            f"it has the prompt, settings and seed of request {first}, and draws another token; "
            f"{len(parted)} seeded requests differ between batches"
        )
        finding = Finding("sampling-seed", message, number, step, error=len(parted), limit=limit)
        return Judgement((with_place(finding, workload, trace),))
    if limit >= len(firsts):
        blind = "seeded requests that depend on their batch, which rounding would hide here (check float32)"
        return Judgement(unseen=doubting(Code.UNSEEN, blind))
    return Judgement(
        notes=(f"{len(firsts)} seeded requests ran in other batches too, and {len(parted)} differed",)
    )
