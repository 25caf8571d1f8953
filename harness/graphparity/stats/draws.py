"""Places drawn tokens in a distribution. The cuts of top-k, top-p and min-p are only known to its noise.

So a token is surely allowed, or surely cut, or a near tie at the cut. Among the sure ones, the draws must
follow the distribution exactly, wherever the sampler's own cut fell.
"""

import numpy as np

from graphparity.base.sampling import DRAW, Draws, Sampling
from graphparity.stats.constants import SCORE_RANGE, STEP_MULTIPLE
from graphparity.trace import Floats, Ints

_TINY = 1e-300


def cuts(
    ranked: Floats, sampling: Sampling, slack: Floats, rest: Floats | float = 0.0
) -> tuple[Floats, Floats]:
    """The value above which a token is surely allowed, and that below which it is surely cut.

    `ranked` [N, M] is best first and after the temperature; `rest` bounds the weight of unlisted tokens.
    Two values may change places if they are within `slack`. Engines order the cuts differently: the first
    figure holds for the order that cuts most, and the second for that which cuts least.
    """
    padded = np.pad(ranked, ((0, 0), (0, 1)), constant_values=-np.inf)
    every, width = np.arange(len(ranked)), ranked.shape[1]
    first_cut = last_kept = np.full(len(ranked), -np.inf)
    if 0 < sampling.top_k <= width:
        first_cut, last_kept = padded[:, sampling.top_k], padded[:, sampling.top_k - 1]
    if sampling.min_p:
        floor = ranked[:, 0] + np.log(sampling.min_p)
        first_cut, last_kept = np.maximum(first_cut, floor), np.maximum(last_kept, floor)
    if sampling.top_p < 1:
        odds = sampling.top_p / (1 - sampling.top_p)
        total = np.exp(ranked).cumsum(axis=1)
        left = np.maximum((ranked > (first_cut + slack)[:, None]).sum(axis=1), 1)
        low = total[every, left - 1] / (1 + np.exp(np.minimum(slack, 50)) / odds)
        high = (total[:, -1] + rest) / (1 + np.exp(-slack) / odds)
        first_cut = np.maximum(first_cut, padded[every, (total < low[:, None]).sum(axis=1) + 1])
        last_kept = np.maximum(last_kept, padded[every, (total < high[:, None]).sum(axis=1)])
    return first_cut + slack, last_kept - slack


def place_draws(
    logprobs: Floats,
    tokens: Ints,
    sampling: Sampling,
    noise: Floats,
    ids: Ints | None = None,
    draft: Floats | None = None,
) -> Draws:
    """Place each row's token. `logprobs` cover the vocabulary, or else the best tokens `ids`.

    `draft` holds a draft model's probabilities, over the vocabulary.
    """
    draws, every = np.zeros(len(tokens), DRAW), np.arange(len(tokens))
    values = (logprobs - logprobs.max(axis=1, keepdims=True)) / sampling.temperature
    ranked = np.sort(values, axis=1)[:, ::-1]
    draws["noise"] = noise / sampling.temperature
    rest = 0.0 if ids is None else _unlisted_weight(logprobs, sampling)
    above, below = cuts(ranked, sampling, STEP_MULTIPLE * draws["noise"], rest)
    if ids is None:
        ids, own = np.arange(values.shape[1])[None], values[every, tokens]
    else:  # an unlisted token is at most as likely as the last listed, which is therefore never sure
        own = np.where(ids == tokens[:, None], values, ranked[:, -1:]).max(axis=1)
        above = np.maximum(above, ranked[:, -1])
    with np.errstate(invalid="ignore"):
        draws["beyond"] = np.where(np.isneginf(own), np.inf, np.maximum(below - own, 0.0))
    counts = (ranked > above[:, None]).sum(axis=1)
    draws["placed"] = (own > above) & (counts > 1)
    sure = ranked[:, : max(counts.max(), 1)]
    weights = np.exp(sure) * (sure > above[:, None])
    total = weights.sum(axis=1) + _TINY
    shares, last = weights / total[:, None], sure[every, np.maximum(counts - 1, 0)]
    masks = {
        "likelier": sure > own[:, None],
        "tied": sure == own[:, None],
        "first": sure == 0,
        "last": sure == last[:, None],
    }
    for name, mask in masks.items():
        draws[name] = (shares * mask).sum(axis=1)
    earlier = (values > above[:, None]) & (ids < tokens[:, None])
    draws["earlier"] = np.exp(values, where=earlier, out=np.zeros_like(values)).sum(axis=1) / total
    draws["own"], draws["is_last"] = np.exp(own) / total, own == last
    scores = np.maximum(sure, -SCORE_RANGE)
    mean = (shares * scores).sum(axis=1)
    draws["score"] = np.maximum(own, -SCORE_RANGE) - mean
    draws["score_variance"] = (shares * np.square(scores - mean[:, None])).sum(axis=1)
    if draft is not None:
        chances = np.exp(values) * (values > above[:, None]) / total[:, None]
        for column, feature in enumerate(_draft_features(chances, draft)):
            centred = feature - (chances * feature).sum(axis=1, keepdims=True)
            draws["by_draft"][:, column] = centred[every, tokens]
            draws["by_draft_variance"][:, column] = (chances * np.square(centred)).sum(axis=1)
    return draws


def _draft_features(chances: Floats, draft: Floats) -> tuple[Floats, Floats]:
    """Which tokens the draft favours; and how much it likes the others, which replace a rejected token."""
    ratios = np.minimum(draft / (chances + _TINY), 1.0)
    lacking = chances * (1 - ratios)
    usual = (lacking * ratios).sum(axis=1, keepdims=True) / (lacking.sum(axis=1, keepdims=True) + _TINY)
    return (ratios == 1).astype(float), (1 - ratios) * (ratios - usual)


def _unlisted_weight(logprobs: Floats, sampling: Sampling) -> Floats:
    """The most that the unlisted tokens can weigh after the temperature, where the best weighs 1."""
    if sampling.temperature > 1:  # countless unlikely tokens could then outweigh all
        return np.full(len(logprobs), np.inf)
    left, best = np.maximum(1 - np.exp(logprobs).sum(axis=1), 0) + 1e-5, logprobs.max(axis=1)
    power = 1 / sampling.temperature - 1
    return np.asarray(left * np.exp(power * (logprobs.min(axis=1) - best) - best))
