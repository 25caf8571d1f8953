"""Judges a side's tokens and log-probabilities against the reference's."""

from dataclasses import replace
from functools import partial

import numpy as np

from graphparity.base.judgement import Code, Judgement, StepTable, StepTokens, Top, doubting
from graphparity.base.words import shown_ratio
from graphparity.judges.comparison import Comparison, compare
from graphparity.judges.pairs import Pairs
from graphparity.judges.routes import are_renumbered
from graphparity.judges.run import Run, Side
from graphparity.stats.measure import cost_of
from graphparity.stats.noise import Measured, Tolerance
from graphparity.trace import Floats, Trace

# Top tokens are the bulk of a result, so it keeps few of them, and for the worst steps only.
SHOWN_TOKENS = 5
MOST_STEPS_WITH_TOKENS = 1000
TOKENS_ONLY = "the candidate gives no true log-probabilities, so only tokens were compared"


def compare_sides(reference: Side, candidate: Side, tolerance: Tolerance, followed: Tolerance) -> Comparison:
    """`followed` is the tolerance once the oracle has taken the candidate's routes."""
    names = (
        ("the reference", "the candidate")
        if reference.name == candidate.name
        else (reference.name, candidate.name)
    )
    against, trace = partial(compare, reference.workload, reference.trace, names=names), candidate.trace
    comparison = against(trace, followed)
    is_whole = comparison.tally and not comparison.tally.uncompared
    is_explained = is_whole and all(finding.kind.startswith("route") for finding in comparison.findings)
    if is_explained or not are_renumbered(tolerance, trace):
        return comparison
    unread = against(replace(trace, routes=None), tolerance)
    return comparison if unread.findings else unread


def judge_tokens(run: Run) -> Judgement:
    assert run.reference and run.comparison
    reference, trace, pairs, ratios = run.reference, run.candidate.trace, run.pairs, run.comparison.ratios
    steps = (
        None
        if pairs is None or ratios is None
        else tabulate(reference.trace, trace, pairs, ratios, reference.prompts)
    )
    noise = run.tolerance.noise if isinstance(run.tolerance, Measured) else None
    said = Judgement(notes=(TOKENS_ONLY,) * trace.tokens_only, noise=noise, steps=steps)
    return run.comparison + said + _cost(run)


def _cost(run: Run) -> Judgement:
    """What a quantized candidate loses, beside what plain rounding to its scheme loses."""
    measured, pairs, trace = run.tolerance, run.pairs, run.candidate.trace
    if (
        not (isinstance(measured, Measured) and measured.noise.cost and run.reference and pairs)
        or trace.tokens_only
    ):
        return Judgement()
    rows, plain = pairs.reference_rows, measured.noise.cost
    own = cost_of(measured.anchor, rows, trace, pairs.candidate_rows, run.reference.trace.top_ids[rows])
    note = (
        f"its {measured.noise.precision} costs a KL divergence of {own['kl']:.2g}, and keeps "
        f"{own['top_1']:.1%} of the best tokens; plain rounding gives {plain['kl']:.2g} "
        f"and {plain['top_1']:.1%}"
    )
    unseen = doubting(
        Code.COARSE_ROUNDING, "small errors under its coarse rounding (check it unquantized too)"
    )
    return Judgement(notes=(note,), unseen=unseen, figures={"quantization": own, "plain_rounding": plain})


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
