"""The workload of a sampled check: wide batches, since a small error needs thousands of draws.

Each prompt stands in two neighbouring rows and each batch runs twice, so that shared random numbers show.
A third of the rows have no cut, which shows the temperature best. Another third draw from the best three
tokens, where a small bias is plainest.
"""

import math
from dataclasses import replace
from itertools import cycle

from graphparity.base.sampling import Sampling
from graphparity.base.sizes import require_comparable_size
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.mode import Traits
from graphparity.runner import Facts
from graphparity.workloads.build import Encode, filled, from_prompts, in_lockstep
from graphparity.workloads.schedules import BatchShape, RowShape
from graphparity.workloads.shapes import is_small

_DRAWS = {"quick": 6144, "default": 24576, "thorough": 98304}  # twice as many on a small model
_ROWS, _STEPS, _PROMPT, _NARROW = 96, 32, 8, 3
_FEWEST_STEPS = 4
_FEW_ROWS = 8  # an engine that runs fewer at once gets a quarter of the draws


def draw_workload(
    case: Case, sampling: Sampling, traits: Traits, facts: Facts, encode: Encode, times: int = 1
) -> Workload:
    wanted = times * _DRAWS[case.effort] * (2 if is_small(facts) else 1)
    wanted //= 4 if (facts.largest_batch or _ROWS) < _FEW_ROWS else 1
    count = len(case.prompts or ())
    usual = min(_STEPS, max(_FEWEST_STEPS, wanted // (4 * count))) if count else _STEPS  # each has four rows
    steps = max(1, min(case.steps or usual, facts.context - _PROMPT))
    rows = case.batch_size or min(_ROWS, max(6, wanted // steps // 2))
    # One batch is small enough for a captured graph.
    sizes = [min(rows, *traits.buckets[-1:])] if traits.buckets else []
    sizes += [rows] * max(1, round(wanted / (2 * rows * steps)))
    pairs = sum((size + 1) // 2 for size in sizes)
    sizes += [rows] * math.ceil((count - pairs) / ((rows + 1) // 2))  # for the prompts that are left over
    if case.prompts is None:
        repeats = (3 if traits.draft_length and pair % 2 else 0 for pair in range(pairs))
        shape = BatchShape(tuple(RowShape(_PROMPT, steps, period=period) for period in repeats))
        requests = cycle(filled([shape], case, encode).requests)
    else:
        requests = cycle(from_prompts(case, Traits(), facts, encode).requests)
    narrow = replace(sampling, top_k=min(sampling.top_k or _NARROW, _NARROW))
    settings, batches = cycle([sampling, Sampling(sampling.temperature), narrow]), []
    for size in sizes:
        own: list[Request] = []
        while len(own) < size:
            request = next(requests)
            room = facts.context - len(request.prompt) + 1
            own += [Request(request.prompt, min(steps, room), sampling=next(settings))] * 2
        batches += [Batch(tuple(own[:size]))] * 2
    workload = Workload(tuple(batches))
    if count:
        require_comparable_size(sum(request.steps for request in workload.requests), case.top_k)
    return workload if facts.ragged else in_lockstep(workload, traits, facts.context, stretch=False)
