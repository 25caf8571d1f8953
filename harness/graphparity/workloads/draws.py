"""The workload of a sampled check: wide batches, since a small error needs thousands of draws.

Each prompt stands in two neighbouring rows and each batch runs twice, so that shared random numbers show.
A third of the rows have no cut, which shows the temperature best. Another third draw from the best three
tokens, where a small bias is plainest. Smaller batches then try penalties under greedy decoding, and seeds.
"""

import math
from collections import Counter
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Any

from graphparity.base.sampling import BIAS, FREQUENCY, PRESENCE, REPETITION, SEED, Sampling, Samplings
from graphparity.base.sizes import require_comparable_size
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.errors import UsageError
from graphparity.mode import Traits
from graphparity.runner import Facts
from graphparity.workloads.build import Encode, filled, from_prompts, in_batches, in_lockstep
from graphparity.workloads.schedules import BatchShape, RowShape
from graphparity.workloads.shapes import fitted, is_small

_DRAWS = {"quick": 6144, "default": 24576, "thorough": 98304}  # twice as many on a small model
_ROWS, _STEPS, _PROMPT, _NARROW = 96, 32, 8, 3
_FEWEST_STEPS = 4
_STEERED_ROWS, _STEERED_STEPS, _TURNS = 31, 24, 6  # each setting gets so many turns, with other prompts
_MORE_REPETITION = 3
_PENALTIES = {REPETITION: 1.5, FREQUENCY: 0.7, PRESENCE: 1.5}
_BIASED_TOKENS, _BIAS = 12, -4.0  # the prompts' commonest, which are the likeliest to be chosen
_SEEDED_ROWS, _SEEDED_STEPS = 24, 6
_FEW_ROWS = 8  # an engine that runs fewer at once gets a quarter of the draws


def draw_workload(
    case: Case, samplings: Samplings, traits: Traits, facts: Facts, encode: Encode, times: int = 1
) -> Workload:
    if strays := [
        token for each in samplings.each for token, _ in each.logit_bias if token >= facts.vocabulary
    ]:
        raise UsageError(f"logit_bias names the token {strays[0]}, and {case.model} has {facts.vocabulary}")
    asked = [replace(each, on_prompt=facts.penalises_prompt) for each in samplings.each]
    drawn = [replace(each, seed=None) for each in asked if each.temperature]
    batches = _wide(case, drawn, traits, facts, encode, times) if drawn else []
    batches += _steered(case, asked, traits, facts, encode) + _seeded(case, asked, traits, facts, encode)
    workload = Workload(tuple(batches))
    if case.prompts:
        require_comparable_size(sum(request.steps for request in workload.requests), case.top_k)
    return workload if facts.ragged else in_lockstep(workload, traits, facts.context, stretch=False)


def _uneven(case: Case, facts: Facts, encode: Encode, rows: int, steps: int) -> list[Request]:
    """Prompts of many lengths, which end one after another, so that rows are padded and move."""
    steps = case.steps or steps
    if case.prompts is None:
        shape = BatchShape(tuple(RowShape(4 + row * 7 % 23, 1) for row in range(rows)))
        own = filled(fitted([shape], replace(case, batch_size=None), Traits(), facts), case, encode).requests
    else:
        own = tuple(islice(cycle(from_prompts(case, Traits(), facts, encode).requests), rows))
    return [
        Request(each.prompt, max(1, min(steps - row % 5 * steps // 8, facts.context - len(each.prompt) + 1)))
        for row, each in enumerate(own)
    ]


def _steered(case: Case, asked: list[Sampling], traits: Traits, facts: Facts, encode: Encode) -> list[Batch]:
    """Greedy rows with each penalty that the side has, beside plain and sampled ones."""
    requests = _uneven(case, facts, encode, _STEERED_ROWS, _STEERED_STEPS)
    greedy = Sampling(0, on_prompt=facts.penalises_prompt)
    common = Counter(token for request in requests for token in request.prompt).most_common(_BIASED_TOKENS)
    values: dict[str, Any] = {**_PENALTIES, BIAS: tuple(sorted((token, _BIAS) for token, _ in common))}
    # It needs logits, and such a side is judged by log-probabilities.
    if facts.variants or facts.plain_rounding:
        del values[REPETITION]
    own = [replace(greedy, **{name: value}) for name, value in values.items() if name in facts.abilities]
    if not own and all(each.temperature for each in asked):
        return []
    # Which tokens a repetition penalty counts shows only where one of them would be chosen.
    own += [each for each in own if REPETITION in each.extras] * _MORE_REPETITION
    settings = [greedy, *own, *(replace(each, seed=None) for each in asked)]
    rows = [replace(each, sampling=setting) for each, setting in zip(cycle(requests), settings * _TURNS)]
    captured = rows[: max(traits.buckets, default=0)]  # one batch is small enough for a graph
    sized = replace(case, batch_size=case.batch_size or len(rows))
    return [batch for each in (rows, captured) for batch in in_batches(each, sized).batches]


def _seeded(case: Case, asked: list[Sampling], traits: Traits, facts: Facts, encode: Encode) -> list[Batch]:
    """The same seeded requests together, reversed among others, and alone. A verifier need not repeat."""
    drawn = [each for each in asked if each.temperature]
    is_asked = any(each.seed is not None for each in drawn)
    if not (is_asked or (drawn and SEED in facts.abilities and not traits.draft_length)):
        return []
    requests = _uneven(case, facts, encode, _SEEDED_ROWS, _SEEDED_STEPS)
    seeded = [
        replace(request, sampling=replace(each, seed=((each.seed or case.seed) + row) % 2**30))
        for row, (request, each) in enumerate(zip(requests, cycle(drawn)))
    ]
    mates = cycle([Sampling(0), Sampling(drawn[0].temperature, top_k=_NARROW)])
    among = [row for each in seeded[::-1] for row in (replace(each, sampling=next(mates)), each)]
    sized = replace(case, batch_size=case.batch_size or len(among))
    return [batch for rows in (seeded, among, seeded[:1]) for batch in in_batches(rows, sized).batches]


def _wide(
    case: Case, drawn: list[Sampling], traits: Traits, facts: Facts, encode: Encode, times: int
) -> list[Batch]:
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
    thirds = (
        (each, Sampling(each.temperature), replace(each, top_k=min(each.top_k or _NARROW, _NARROW)))
        for each in drawn
    )
    settings, batches = cycle(chain.from_iterable(thirds)), []
    for size in sizes:
        own: list[Request] = []
        while len(own) < size:
            request = next(requests)
            room = facts.context - len(request.prompt) + 1
            own += [Request(request.prompt, min(steps, room), sampling=next(settings))] * 2
        batches += [Batch(tuple(own[:size]))] * 2
    return batches
