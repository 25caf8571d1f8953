"""Builds the table of single steps that a report shows."""

import numpy as np

from graphparity.base.check import StepTable, StepTokens, Top
from graphparity.base.text import shown_ratio
from graphparity.base.trace import Floats, Trace
from graphparity.rule.align import Pairs

# Top tokens are the bulk of a result, so it keeps few of them, and for the worst steps only.
SHOWN_TOKENS = 5
MOST_STEPS_WITH_TOKENS = 1000


def tabulate(
    reference: Trace, candidate: Trace, pairs: Pairs, ratios: Floats, prompts: tuple[str, ...]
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
        ratios=tuple(tuple(map(shown_ratio, row)) for row in np.split(ratios, ends[:-1])),
        tokens=tokens,
        texts={
            str(token): text for token, text in (candidate.texts | reference.texts).items() if token in shown
        },
        prompts=prompts,
    )


def _top(trace: Trace, row: int) -> Top:
    ids, values = trace.top_ids[row, :SHOWN_TOKENS].tolist(), trace.top_logprobs[row, :SHOWN_TOKENS].tolist()
    return Top(int(trace.tokens[row]), tuple(ids), tuple(round(value, 6) for value in values))
