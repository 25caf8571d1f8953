"""What a report needs to show single steps: each one's error over its limit, and both sides' top tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphparity.trace import Floats, Trace

if TYPE_CHECKING:
    from graphparity.rule.align import Pairs  # the rule imports Result, which holds a table

# Top tokens are the bulk of a result, so it keeps few of them, and for the worst steps only.
SHOWN_TOKENS = 5
MOST_STEPS_WITH_TOKENS = 1000


@dataclass(frozen=True)
class Top:
    emitted: int
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class StepTokens:
    request: int
    step: int
    reference: Top
    candidate: Top


@dataclass(frozen=True)
class StepTable:
    ratios: tuple[tuple[float, ...], ...]  # by request, then compared step; above 1 fails
    tokens: tuple[StepTokens, ...]
    texts: dict[str, str]  # by token id
    prompts: tuple[str, ...] = ()  # by request; empty where the reference could not spell them


def tabulate(
    reference: Trace, candidate: Trace, pairs: "Pairs", ratios: Floats, prompts: tuple[str, ...]
) -> StepTable:
    ends = np.cumsum(np.bincount(pairs.requests, minlength=reference.request_count))
    tokens = tuple(
        StepTokens(
            int(pairs.requests[at]),
            int(pairs.steps[at]),
            _top(reference, pairs.reference_rows[at]),
            _top(candidate, pairs.candidate_rows[at]),
        )
        for at in np.sort(np.argsort(-ratios, kind="stable")[:MOST_STEPS_WITH_TOKENS])
    )
    shown = {
        token
        for step in tokens
        for top in (step.reference, step.candidate)
        for token in (top.emitted, *top.ids)
    }
    return StepTable(
        ratios=tuple(tuple(float(f"{ratio:.3g}") for ratio in row) for row in np.split(ratios, ends[:-1])),
        tokens=tokens,
        texts={
            str(token): text for token, text in (candidate.texts | reference.texts).items() if token in shown
        },
        prompts=prompts,
    )


def _top(trace: Trace, row: int) -> Top:
    ids, values = trace.top_ids[row, :SHOWN_TOKENS].tolist(), trace.top_logprobs[row, :SHOWN_TOKENS].tolist()
    return Top(int(trace.tokens[row]), tuple(ids), tuple(round(value, 6) for value in values))
