"""How a side took its log-probabilities: raw, after a temperature or a cut, or one place off."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphparity.base.sampling import Sampling
from graphparity.stats import constants
from graphparity.stats.arrays import Values, best_first, like, namespace, on_host, picked
from graphparity.stats.draws import cuts
from graphparity.trace import Floats, Ints

RAW = Sampling()
# People choose round settings.
_TEMPERATURES = (*(step / 20 for step in range(2, 31)), 1.75, 2.0)
_CUTS: tuple[dict[str, Any], ...] = (
    *({"top_p": share} for share in (0.99, 0.98, 0.95, 0.92, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)),
    *({"top_k": count} for count in (5, 10, 20, 40, 50, 64, 100)),
    *({"min_p": share} for share in (0.01, 0.02, 0.05, 0.1)),
)
_SEARCHED_TOKENS = 4096  # the best ones; a cut beyond them moves next to nothing


@dataclass(frozen=True)
class Reading:
    sampling: Sampling = RAW
    shift: int = 0  # each value belongs to the token so many places later

    def __str__(self) -> str:
        return "raw" if self.sampling == RAW else f"taken after {self.sampling}"


def bounds(logits: Values, tokens: Ints, sampling: Sampling) -> Floats:
    """[N, 2]: each token's least and greatest log-probability, wherever a near tie puts the cut."""
    xp = namespace(logits)
    values = logits - xp.amax(logits, 1)[:, None]
    values /= sampling.temperature
    own, weights = picked(values, like(tokens.astype(int), values)), xp.exp(values)
    if replace(sampling, temperature=1.0) == RAW:
        return np.stack([on_host(own - xp.log(weights.sum(1)))] * 2, axis=1)
    above, below = cuts(
        values, sampling, xp.full_like(own, constants.STEP_MULTIPLE * constants.LEAST_DRAW_NOISE)
    )
    most, least = ((weights * kept).sum(1) for kept in (values >= below[:, None], values > above[:, None]))
    return np.stack([on_host(own - xp.log(most)), on_host(own - xp.log(least.clip(min=1.0)))], axis=1)


def recognise(logits: Values, tokens: Ints, shifted: dict[int, Floats], declared: Sampling | None) -> Reading:
    """The reading that fits a sample best. `shifted` has the side's values for each shift that is tried."""
    # Readings are compared on the same tokens, and a rollout's ends have no value under a shift.
    if np.isfinite(list(shifted.values())).all(axis=0).sum() < constants.FEWEST_ROLLOUT_TOKENS:
        shifted = {0: shifted[0]}
    if not (kept := np.isfinite(list(shifted.values())).all(axis=0)).any():
        return Reading()
    logits, tokens = logits[like(kept, logits)], tokens[kept]

    def error(truth: Floats, shift: int) -> float:
        return float(np.fmin(np.abs(shifted[shift][kept] - truth), 1.0).mean())

    known = [RAW, *([Sampling(declared.temperature), declared] if declared else [])]
    truths = {each: bounds(logits, tokens, each).mean(axis=1) for each in known}
    best = Reading(min(known, key=lambda each: error(truths[each], 0)))
    if len(tokens) < constants.FEWEST_ROLLOUT_TOKENS:
        return best
    least = error(truths[best.sampling], 0)
    for sampling, truth in (*truths.items(), *_round_settings(logits, tokens)):
        for shift in shifted:
            # An unshifted reading with no cut explains more with less, so a cut must beat it clearly.
            if (own := error(truth, shift)) < (
                constants.FAR_BETTER if best.sampling in known and not best.shift else constants.BETTER
            ) * least:
                best, least = Reading(sampling, shift), own
    return best


def _round_settings(logits: Values, tokens: Ints) -> Iterator[tuple[Sampling, Floats]]:
    xp = namespace(logits)
    centred = xp.asarray(logits - xp.amax(logits, 1)[:, None], dtype=xp.float32)
    ranked, own = best_first(centred, _SEARCHED_TOKENS), picked(centred, like(tokens.astype(int), centred))
    for temperature in _TEMPERATURES:
        best, whole = xp.exp(ranked / temperature), xp.exp(centred / temperature).sum(1)
        yield Sampling(temperature), on_host(own / temperature - xp.log(whole))
        total = xp.column_stack([best.cumsum(1), whole])
        for cut in _CUTS:
            sampling = Sampling(temperature, **cut)
            if "top_p" in cut:
                last = (total[:, :-1] < sampling.top_p * whole[:, None]).sum(1)
            else:
                last = (best >= sampling.min_p).sum(1).clip(max=sampling.top_k or _SEARCHED_TOKENS) - 1
            yield sampling, on_host(own / temperature - xp.log(picked(total, last)))
