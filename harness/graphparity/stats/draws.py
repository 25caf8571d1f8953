"""Places drawn tokens in a distribution. The cuts of top-k, top-p and min-p are only known to its noise.

So a token is surely allowed, or surely cut, or a near tie at the cut. Among the sure ones, the draws must
follow the distribution exactly, wherever the sampler's own cut fell.
"""

import numpy as np

from graphparity.base.sampling import DRAW, Draws, Sampling
from graphparity.stats.arrays import Values, best_first, like, namespace, on_host, picked
from graphparity.stats.constants import SCORE_RANGE, STEP_MULTIPLE
from graphparity.trace import Floats, Ints

_TINY = 1e-300
_NUCLEUS_SIZES = (256, 8192)  # tried in turn, since sorting a whole vocabulary costs more than all else


def cuts(values: Values, sampling: Sampling, slack: Values, rest: Values = 0.0) -> tuple[Values, Values]:
    """The value above which a token is surely allowed, and that below which it is surely cut.

    `values` [N, M] come after the temperature; `rest` bounds the weight of unlisted tokens.
    Two values may change places if they are within `slack`. Engines order the cuts differently: the first
    figure holds for the order that cuts most, and the second for that which cuts least.
    """
    xp, width = namespace(values), values.shape[1]
    first_cut = last_kept = xp.full_like(slack, -np.inf)
    if 0 < sampling.top_k <= width:
        ranked = best_first(values, sampling.top_k + 1)
        first_cut = ranked[:, -1] if sampling.top_k < width else first_cut
        last_kept = ranked[:, sampling.top_k - 1]
    if sampling.min_p:
        floor = xp.amax(values, 1) + np.log(sampling.min_p)
        first_cut, last_kept = xp.maximum(first_cut, floor), xp.maximum(last_kept, floor)
    if sampling.top_p < 1:
        odds, weights = sampling.top_p / (1 - sampling.top_p), xp.exp(values)
        left = whole = weights.sum(1)
        if sampling.top_k or sampling.min_p:
            left = xp.maximum((weights * (values > (first_cut + slack)[:, None])).sum(1), xp.amax(weights, 1))
        low = left / (1 + xp.exp(slack.clip(max=50)) / odds)
        high = (whole + rest) / (1 + xp.exp(-slack) / odds)
        for count in (*_NUCLEUS_SIZES, width):
            total = xp.exp(ranked := best_first(values, count)).cumsum(1)
            if count >= width or (total[:, -2] >= high).all():
                break
        first_cut = xp.maximum(first_cut, picked(ranked, (total < low[:, None]).sum(1) + 1))
        last_kept = xp.maximum(last_kept, picked(ranked, (total < high[:, None]).sum(1)))
    return first_cut + slack, last_kept - slack


def place_draws(
    logprobs: Values,
    tokens: Ints,
    sampling: Sampling,
    noise: Floats,
    ids: Ints | None = None,
    draft: Values | None = None,
) -> Draws:
    """Place each row's token. `logprobs` cover the vocabulary, or else the best tokens `ids`.

    `draft` holds a draft model's probabilities, over the vocabulary.
    """
    xp, draws, drawn = namespace(logprobs), np.zeros(len(tokens), DRAW), like(tokens.astype(int), logprobs)
    values = (logprobs - xp.amax(logprobs, 1)[:, None]) / sampling.temperature
    draws["noise"] = noise / sampling.temperature
    rest = 0.0 if ids is None else _unlisted_weight(logprobs, sampling)
    above, below = cuts(values, sampling, like(STEP_MULTIPLE * draws["noise"], values), rest)
    if ids is None:
        ids, own = like(np.arange(values.shape[1]), values)[None], picked(values, drawn)
    else:  # an unlisted token is at most as likely as the last listed, which is therefore never sure
        own = np.where(ids == tokens[:, None], values, values.min(1)[:, None]).max(1)
        above = np.maximum(above, values.min(1))
    is_sure = values > above[:, None]
    counts, earlier = is_sure.sum(1), is_sure & (ids < drawn[:, None])
    most = max(int(counts.max()), 1)
    sure = best_first(values, most) if most <= _NUCLEUS_SIZES[-1] else values
    weights = xp.exp(sure) * (sure > above[:, None])
    total = weights.sum(1) + _TINY
    shares, last = weights / total[:, None], xp.amin(xp.where(sure > above[:, None], sure, 0.0), 1)
    scores = sure.clip(min=-SCORE_RANGE)
    mean = (shares * scores).sum(1)
    with np.errstate(invalid="ignore"):
        beyond = xp.where(xp.isneginf(own), np.inf, (below - own).clip(min=0.0))
    fields = {
        "beyond": beyond,
        "placed": (own > above) & (counts > 1),
        "likelier": (shares * (sure > own[:, None])).sum(1),
        "tied": (shares * (sure == own[:, None])).sum(1),
        "first": (shares * (sure == 0)).sum(1),
        "last": (shares * (sure == last[:, None])).sum(1),
        "earlier": (xp.exp(values) * earlier).sum(1) / total,
        "own": xp.exp(own) / total,
        "is_last": own == last,
        "score": own.clip(min=-SCORE_RANGE) - mean,
        "score_variance": (shares * xp.square(scores - mean[:, None])).sum(1),
    }
    for name, field in fields.items():
        draws[name] = on_host(field)
    if draft is not None:
        chances = xp.exp(values) * is_sure / total[:, None]
        for column, feature in enumerate(_draft_features(chances, draft)):
            centred = feature - (chances * feature).sum(1)[:, None]
            draws["by_draft"][:, column] = on_host(picked(centred, drawn))
            draws["by_draft_variance"][:, column] = on_host((chances * xp.square(centred)).sum(1))
    return draws


def _draft_features(chances: Values, draft: Values) -> tuple[Values, Values]:
    """Which tokens the draft favours; and how much it likes the others, which replace a rejected token."""
    ratios = (draft / (chances + _TINY)).clip(max=1.0)
    lacking = chances * (1 - ratios)
    usual = (lacking * ratios).sum(1) / (lacking.sum(1) + _TINY)
    return ratios * (ratios == 1), (1 - ratios) * (ratios - usual[:, None])


def _unlisted_weight(logprobs: Floats, sampling: Sampling) -> Floats:
    """The most that the unlisted tokens can weigh after the temperature, where the best weighs 1."""
    if sampling.temperature > 1:  # countless unlikely tokens could then outweigh all
        return np.full(len(logprobs), np.inf)
    left, best = np.maximum(1 - np.exp(logprobs).sum(axis=1), 0) + 1e-5, logprobs.max(axis=1)
    power = 1 / sampling.temperature - 1
    return np.asarray(left * np.exp(power * (logprobs.min(axis=1) - best) - best))
