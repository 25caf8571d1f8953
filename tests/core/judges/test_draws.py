"""The rule for draws, on distributions that need no model."""

import numpy as np
import pytest

from graphparity.base.sampling import Sampling
from graphparity.base.workload import Batch, Request, Workload
from graphparity.completions import bare_step
from graphparity.judges.draws import weigh_draws
from graphparity.stats.draws import cuts, place_draws
from graphparity.trace import Path, Trace

ROWS, STEPS = 768, 32


def kinds(truth, drawn_from, sampling=Sampling(), seed=0, ids=None):  # noqa: B008
    tokens = np.random.default_rng(seed + 99).choice(len(drawn_from), ROWS * STEPS, p=drawn_from)
    logprobs = np.tile(np.log(truth), (len(tokens), 1))
    listed = None if ids is None else np.tile(ids, (len(tokens), 1))
    draws = place_draws(logprobs, tokens, sampling, np.full(len(tokens), 1e-4), listed)
    workload = Workload((Batch(tuple(Request((row,), STEPS, sampling=sampling) for row in range(ROWS))),))
    trace = Trace.of([[bare_step(int(t), Path()) for t in row] for row in tokens.reshape(ROWS, STEPS)])
    return {finding.kind for finding in weigh_draws(workload, trace, draws, seed, coarse=False).findings}


@pytest.mark.parametrize("seed", range(5))
def test_right_draws_have_no_finding_even_where_tokens_are_exactly_as_likely(seed):
    assert not kinds([0.4, 0.2, 0.2, 0.2], [0.4, 0.2, 0.2, 0.2], seed=seed)


def test_a_bias_of_three_points_in_a_narrow_distribution_is_found():
    assert "sampling-likeliest" in kinds([0.6, 0.3, 0.1], [0.63, 0.27, 0.1])


def test_one_token_past_the_cut_is_a_finding():
    assert kinds([0.6, 0.35, 0.05], [0.6315, 0.3682, 0.0003], Sampling(top_p=0.9)) == {"sampling-outside"}


@pytest.mark.parametrize("drawn_from", [[0.6, 0.3, 0.1], [2 / 3, 1 / 3, 0]])
def test_a_near_tie_at_the_cut_may_fall_either_way(drawn_from):
    assert not kinds([0.6, 0.3, 0.1], drawn_from, Sampling(top_p=0.9))


def test_a_list_of_the_best_tokens_is_enough():
    whole = [0.5, 0.3, 0.1, 0.05, 0.05]
    assert not kinds(whole[:3], whole, ids=[0, 1, 2])
    assert kinds(whole[:3], [0.55, 0.25, 0.1, 0.05, 0.05], ids=[0, 1, 2])


def test_top_p_may_come_before_or_after_top_k():
    ranked = np.log([[0.4, 0.3, 0.2, 0.1]]) - np.log(0.4)
    above, below = cuts(ranked, Sampling(top_k=3, top_p=0.75), np.array([1e-3]))
    assert (ranked > above).sum() == 2 and (ranked >= below).sum() == 3
