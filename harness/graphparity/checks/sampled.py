"""A sampled check: the candidate draws by its own means, and the oracle then scores what it drew."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from graphparity.base.judgement import Judgement
from graphparity.base.sampling import DRAW, REPETITION, Draws
from graphparity.base.words import Progress
from graphparity.base.workload import Request, Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.flow.baseline import without_chats
from graphparity.flow.measuring import run_oracle
from graphparity.flow.side import following, run_side
from graphparity.judges.draws import broken_draws, judge_draws
from graphparity.judges.evidence import judge_evidence, judge_scheduler
from graphparity.judges.pairs import malformed
from graphparity.judges.run import Run, Side, judge
from graphparity.judges.seeds import judge_seeds
from graphparity.mode import Mode
from graphparity.results.check import OpenCheck, open_check
from graphparity.runner import Facts, RunSpec
from graphparity.stats.constants import MORE_DRAWS, OWN_LIST_NOISE, SUSPECT_MARGIN
from graphparity.stats.draws import place_draws
from graphparity.trace import Floats, Ints, OracleTrace
from graphparity.workloads.build import Encode
from graphparity.workloads.draws import draw_workload

_JUDGES = (judge_draws, judge_seeds, judge_evidence, judge_scheduler)


def run_sampled(case: Case, mode: Mode, progress: Progress) -> tuple[OpenCheck, Facts | None]:
    """The check, and the candidate's facts if it ran."""
    started, blank = time.monotonic(), open_check(case, mode)

    def attempt(case: Case, times: int) -> tuple[OpenCheck, Facts | None]:
        try:
            side = run_side(RunSpec(case, mode), partial(_plan, case, mode, times), progress)
            said = judge(Run(case, side, draws=_placed(case, side, progress)), _JUDGES)
        except CouldNotRun as failure:
            return blank.not_run(failure), None
        return replace(
            blank, dtype=side.dtype_under(case), workload_digest=side.workload.digest
        ) + said, side.facts

    check, facts = attempt(case, 1)
    if (first := check.close()).ok and (margin := first.tally.margin) > SUSPECT_MARGIN:
        check, facts = attempt(replace(case, seed=case.seed ^ 2**30), MORE_DRAWS)
        again = f"a first run came to {margin:.0%} of a limit, so this one has {MORE_DRAWS} times the draws"
        check += Judgement(notes=(again,))
    return check + Judgement(seconds=time.monotonic() - started), facts


def _plan(case: Case, mode: Mode, times: int, facts: Facts, encode: Encode) -> tuple[Workload, None]:
    if not (case.sampling and facts.samples):
        raise Unavailable(f"{mode.short_name} cannot be asked to sample; its runner must set Facts.samples")
    return draw_workload(without_chats(case), case.sampling, mode.traits, facts, encode, times), None


def _placed(case: Case, candidate: Side, progress: Progress) -> Draws | None:
    if problem := malformed(candidate.trace):
        raise CouldNotRun(f"the candidate's trace is unusable: {problem}")
    if broken_draws(candidate):
        return None
    if candidate.facts.variants or candidate.facts.plain_rounding:
        return _by_own_list(candidate)
    oracle = run_oracle(replace(case, modes=(candidate.mode,)), candidate, progress, following(candidate))
    assert isinstance(oracle.trace, OracleTrace)
    return oracle.trace.draws


def _by_own_list(candidate: Side) -> Draws:
    """Where no oracle has its weights, its sampler can still be held to its own logits."""
    trace, requests = candidate.trace, candidate.workload.requests
    if trace.tokens_only or candidate.facts.tempers_logprobs:
        raise CouldNotRun(
            "no oracle has this engine's weights, and it lists no raw log-probabilities while it samples; "
            "launch it on MODEL's own unquantized weights"
        )
    draws, guide = np.zeros(len(trace.tokens), DRAW), trace.guide()
    for number, request in enumerate(requests):
        assert request.sampling
        rows = trace.span(number)
        values, ids = trace.top_logprobs[rows], trace.top_ids[rows]
        if request.sampling.steers:
            values = _steered_lists(request, guide.tokens_of(number), values, ids)
        noise = np.full(len(values), OWN_LIST_NOISE)
        draws[rows] = place_draws(values, trace.tokens[rows], request.sampling.cut, noise, ids)
        draws["steered"][rows] = values[:, 0] < values.max(axis=1)
    if trace.left_out is not None:
        draws[trace.left_out] = np.zeros((), DRAW)
    return draws


def _steered_lists(request: Request, tokens: list[int], values: Floats, ids: Ints) -> Floats:
    """A token that falls below the last one listed stays there, since an unlisted one may be that likely."""
    sampling = request.sampling
    assert sampling
    lowers = (
        min(sampling.frequency_penalty, sampling.presence_penalty, *(-by for _, by in sampling.logit_bias))
        >= 0
    )
    if sampling.temperature or REPETITION in sampling.extras or not lowers:
        raise CouldNotRun(
            f"no oracle has this engine's weights, and its top tokens alone cannot show {sampling}; "
            "use temperature=0 with a frequency or presence penalty above 0, or a bias below 0"
        )
    zeros = np.zeros(1 + max([ids.max(), *request.prompt, *tokens, *dict(sampling.logit_bias)]))
    changes = [sampling.steered(zeros, request.prompt, tokens[:step])[own] for step, own in enumerate(ids)]
    return np.asarray(np.maximum(values + changes, values.min(axis=1, keepdims=True)))
