"""Whether two sides draw from one distribution: a pure numpy function from their draws to findings.

A pilot sample of the reference defines many *features*, each a number computed from one call. Fresh calls of
the two sides are then paired. If they draw alike, a feature's difference is as likely to have either sign, so
by Hoeffding's inequality its sum exceeds t times the root of its sum of squares with a probability of at most
2 exp(-t²/2). That holds for any distribution and any dependence within a call, with no approximation.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.judgement import Finding, Tally
from graphparity.ops.compare import Expectation, OpComparison
from graphparity.ops.outcome import Array, Value, whole
from graphparity.stats.constants import ACCUMULATOR_ROUNDOFF, ATOM, LONGEST_SUM, NINE_IN_TEN, STORED_ROUNDINGS

_QUANTILES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
_ORDINALS = ("likeliest", "second likeliest", "third likeliest", "fourth likeliest")
_MOST_VALUES = 64  # that are counted one by one
_NAN = -1.2345e300  # stands for NaN, so that it can be sorted and counted


@dataclass(frozen=True, eq=False)
class OpDraws:
    """One result over many calls. Each array is [calls, elements]."""

    pilot: Array  # of the reference too
    reference: Array
    candidate: Array
    value: Value
    places: Array  # the elements' flat positions in the result, as a grid


@dataclass(frozen=True, eq=False)
class _Scores:
    """What the pilot says of each draw. Each array is [side, calls, elements]."""

    values: Array
    below: Array  # the share of the pilot that is lower, and half of what is equal
    frequency: Array  # the share that is equal
    rank: Array  # of that share among the element's values; -1 if the pilot lacks it
    foreign: Array  # the reference seems unable to give it


@dataclass(frozen=True, eq=False)
class _Feature:
    kind: str
    tensor: str
    words: str  # with a field for the column, if there are several
    numbers: Array  # [side, calls, columns]
    labels: Array | None = None  # of the columns
    is_share: bool = True


def compare_draws(
    draws: dict[str, OpDraws], expectation: Expectation, alarms: float
) -> tuple[OpComparison, str]:
    """The comparison, and its power in words. Equal distributions fail with a chance below `alarms`."""
    scores = {name: _score(one, expectation) for name, one in draws.items()}
    families = len(draws) * _FEATURES_EACH + len(draws) ** 2 * 2
    worst: dict[str, tuple[float, Finding]] = {}
    margin, count = 0.0, 0
    for feature in _features(draws, scores):
        count += 1
        ratio, finding = _test(feature, alarms / families, expectation.coarsest)
        margin = max(margin, ratio)
        # A wrong distribution of single draws upsets their dependence too, so it is named first.
        rank = ratio + 1000 * (feature.kind == "distribution")
        if ratio > 1 and rank > worst.get(feature.tensor, (0.0, None))[0]:
            worst[feature.tensor] = rank, finding
    assert count + len(draws) <= families
    findings = {name: finding for name, (_, finding) in worst.items()}
    for name, one in draws.items():
        if plain := _frozen(name, one) if name in findings else None:
            findings[name] = plain
        elif foreign := _foreign(name, one, scores[name], alarms / families):
            findings[name] = foreign
    tally = Tally(
        tensors=len(draws), elements=sum(one.candidate.size for one in draws.values()), margin=margin
    )
    return OpComparison(tuple(findings.values()), tally), _power(scores, alarms / families)


def _limit(alarms: float, columns: int) -> float:
    return math.sqrt(2 * math.log(2 * columns / alarms))


def _test(feature: _Feature, alarms: float, roundoff: float) -> tuple[float, Finding]:
    """The worst column's statistic over its limit, and the finding that it would be."""
    numbers = feature.numbers.reshape(*feature.numbers.shape[:2], -1)
    reference, candidate = numbers.astype(np.float32 if numbers.dtype == bool else np.float64)
    differences = candidate - reference
    # Probabilities that were computed in half precision are off by its rounding.
    slack = 2 * max(roundoff, ACCUMULATOR_ROUNDOFF) * np.abs(reference).sum(0) + 1e-9
    excess = np.maximum(np.abs(differences.sum(0)) - slack, 0)
    statistics = excess / np.sqrt(np.maximum(np.square(differences).sum(0), 1e-30))
    column = int(statistics.argmax())
    limit, form = _limit(alarms, len(statistics)), ".2%" if feature.is_share else ".3g"
    expected, actual = (f"{side[:, column].mean():{form}}" for side in (reference, candidate))
    words = feature.words.format("" if feature.labels is None else feature.labels[column].tolist())
    message = (
        f"{words}: {expected} in the reference, {actual} in the candidate "
        f"({statistics[column]:.1f} standard errors, limit {limit:.1f})"
    )
    finding = whole(feature.kind, feature.tensor, message)
    error = float(statistics[column])
    return error / limit, replace(finding, error=error, limit=limit, expected=expected, actual=actual)


def _score(draws: OpDraws, expectation: Expectation) -> _Scores:
    pilot, values = draws.pilot, np.stack([draws.reference, draws.candidate])
    is_float = pilot.dtype.kind == "f"
    relative = absolute = typical = 0.0
    if is_float:
        finite = pilot[np.isfinite(pilot)]
        typical = float(np.abs(finite).mean()) if finite.size else 0.0
        pilot, values = (np.nan_to_num(x, nan=_NAN, posinf=1e300, neginf=-1e300) for x in (pilot, values))
        relative = STORED_ROUNDINGS * expectation.coarsest + math.sqrt(LONGEST_SUM) * ACCUMULATOR_ROUNDOFF
        if expectation.fixed:
            relative, absolute, typical = expectation.fixed.rtol, expectation.fixed.atol, 0.0
    values = np.ascontiguousarray(values.transpose(2, 0, 1))
    below, frequency = np.zeros((2, *values.shape), np.float32)
    rank, foreign = np.zeros(values.shape, np.int32), np.zeros(values.shape, bool)
    for element, (column, drawn) in enumerate(zip(pilot.T, values, strict=True)):
        atoms, counts = np.unique(column, return_counts=True)
        above = np.searchsorted(atoms, drawn)
        right, left = np.minimum(above, len(atoms) - 1), np.maximum(above - 1, 0)
        nearest, equal = right, atoms[right] == drawn
        if is_float:
            nearest = np.where(drawn - atoms[left] < atoms[right] - drawn, left, right)
            equal = np.abs(drawn - atoms[nearest]) <= absolute + relative * np.maximum(np.abs(drawn), typical)
            drawn[equal] = atoms[nearest][equal]
        shares = counts / len(column)
        lower = np.r_[0, shares.cumsum()]
        below[element] = np.where(equal, lower[nearest] + shares[nearest] / 2, lower[above])
        counted = equal & (shares[nearest] >= ATOM) if is_float else equal
        frequency[element] = np.where(counted, shares[nearest], 0)
        rank[element] = np.where(counted, np.argsort(np.argsort(-counts, kind="stable"))[nearest], -1)
        # With no value seen only once or twice, the pilot has probably seen them all.
        foreign[element] = ~equal & (counts.min() > 2)
    if is_float:
        low, high = pilot.min(), pilot.max()
        foreign |= (values < low - relative * abs(low)) | (values > high + relative * abs(high))
    elif len(seen := np.unique(pilot)) * 16 < pilot.size:
        foreign |= ~np.isin(values, seen)
    return _Scores(
        *(np.ascontiguousarray(x.transpose(1, 2, 0)) for x in (values, below, frequency, rank, foreign))
    )


# An event is tested in four groupings; then come the features of values and of dependence.
_FEATURES_EACH = 4 * (len(_QUANTILES) + len(_ORDINALS) + 3) + 12


def _features(draws: dict[str, OpDraws], scores: dict[str, _Scores]) -> Iterator[_Feature]:
    for name, one in draws.items():
        for words, numbers, is_share in _events(scores[name]):
            for where, pooled, labels in _groupings(one, numbers):
                yield _Feature("distribution", name, f"{where}{words}", pooled, labels, is_share)
        if one.pilot.dtype.kind != "f":
            atoms, counts = np.unique(one.pilot, return_counts=True)
            common = atoms[np.argsort(-counts)[:_MOST_VALUES]]
            shares = np.stack([(scores[name].values == atom).mean(-1) for atom in common], -1)
            yield _Feature("distribution", name, "the share of draws that are {}", shares, common)
        yield from _dependence(name, scores[name], one.places.shape)
    for (name, ours), (other, theirs) in itertools.permutations(scores.items(), 2):
        if ours.values.shape == theirs.values.shape:
            for words, x in (("rank", ours.below - 0.5), ("likelihood", _centred(ours.frequency))):
                product = _aligned(x * (theirs.below - 0.5))
                yield _Feature(
                    "dependence", name, f"how its {words} goes with {other}", product, is_share=False
                )


def _events(scores: _Scores) -> Iterator[tuple[str, Array, bool]]:
    if (scores.rank >= 0).any():
        for rank, ordinal in enumerate(_ORDINALS):
            yield f"the share of draws that are the reference's {ordinal} value", scores.rank == rank, True
        yield "a draw's mean probability under the reference", scores.frequency, True
    for quantile in _QUANTILES:
        yield (
            f"the share of draws below the reference's {quantile:.0%} quantile",
            scores.below < quantile,
            True,
        )
    yield "a draw's mean rank among the reference's", scores.below, True
    yield "a draw's mean distance in rank from the reference's median", np.abs(scores.below - 0.5), True


def _groupings(draws: OpDraws, numbers: Array) -> Iterator[tuple[str, Array, Array | None]]:
    """The whole result, each element, and each place along the first and the last dimension."""
    yield "", numbers.mean(-1), None
    if draws.places.size == 1:
        return
    indices = np.stack(np.unravel_index(draws.places, draws.value.shape), -1)
    yield "at {}, ", numbers, indices.reshape(draws.places.size, -1)
    if draws.places.ndim > 1:
        rows, columns = len(draws.places), draws.places.shape[-1]
        first, last = indices.reshape(rows, -1)[:, 0], indices.reshape(-1, draws.places.ndim)[:columns, -1]
        yield "in row {}, ", numbers.reshape(*numbers.shape[:2], rows, -1).mean(-1), first
        yield "in column {}, ", numbers.reshape(*numbers.shape[:2], -1, columns).mean(-2), last


def _dependence(name: str, scores: _Scores, shape: tuple[int, ...]) -> Iterator[_Feature]:
    def feature(words: str, numbers: Array, labels: Array | None = None, is_share: bool = False) -> _Feature:
        return _Feature("dependence", name, words, numbers, labels, is_share)

    centred, values = math.sqrt(12) * (scores.below - 0.5), scores.values
    elements, pairs = values.shape[-1], values.shape[1] // 2 * 2
    spectrum = np.fft.rfft(centred, 2 * elements)
    if elements > 1:
        lags = np.arange(1, elements)
        products = np.fft.irfft(spectrum * spectrum.conj())[..., 1:elements] / (elements - lags)
        yield feature("the correlation of elements that are {} apart", products, lags)
        yield feature("the variance of one call's mean rank", np.square(centred.mean(-1)))
        yield feature(
            "the variance of one call's mean likelihood", np.square(_centred(scores.frequency).mean(-1))
        )
        strides = np.cumprod(shape[::-1])
        near = np.unique(
            np.r_[lags[:4], 2 ** np.arange(int(math.log2(elements - 1)) + 1), strides[strides < elements]]
        )
        together = np.stack([_aligned(centred[..., lag:] * centred[..., :-lag]) for lag in near], -1)
        yield feature("how much elements that are {} apart move together", together, near)
        if values.dtype.kind != "f":
            ordered = np.sort(values, -1)
            repeats = (ordered[..., 1:] == ordered[..., :-1]).mean(-1)
            yield feature("the share of a call's draws that repeat another", repeats, is_share=True)
            equal = np.stack([(values[..., lag:] == values[..., :-lag]).mean(-1) for lag in near], -1)
            yield feature("the share of elements {} apart that are equal", equal, near, True)
    equal = (values[:, 0:pairs:2] == values[:, 1:pairs:2]).mean(-1)
    yield feature("the share of draws that repeat the last call's", equal, is_share=True)
    shifted = np.fft.irfft(spectrum[:, 0:pairs:2] * spectrum[:, 1:pairs:2].conj()) / elements
    shifts = np.r_[:elements, -elements:0]
    yield feature("the correlation with the last call's draws, shifted by {}", shifted, shifts)


def _aligned(products: Array) -> Array:
    """The mean over elements, each signed by its mean over both sides. A mask moves x and -x apart."""
    return np.asarray((products * np.sign(products.mean((0, 1)))).mean(-1))


def _centred(frequency: Array) -> Array:
    """Less each element's mean over both sides, which swapping a pair of calls leaves as it is."""
    return np.asarray(frequency - frequency.mean((0, 1)))


def _frozen(name: str, draws: OpDraws) -> Finding | None:
    """The plainer words for a mismatch in which nothing is drawn at all."""
    if (draws.candidate == draws.candidate[0]).all() and not (draws.reference == draws.reference[0]).all():
        message = (
            f"all {len(draws.candidate)} calls give one result, as with a frozen seed or too tight a cut"
        )
        return whole("distribution", name, message)
    return None


def _foreign(name: str, draws: OpDraws, scores: _Scores, alarms: float) -> Finding | None:
    """An exact sign test on the calls that hold a foreign value. It needs fewer than the bound does."""
    reference, candidate = scores.foreign.sum(-1)
    more, fewer = int((candidate > reference).sum()), int((candidate < reference).sum())
    tail = sum(_binomial(more + fewer, k) for k in range(fewer + 1)) if more > fewer else 1.0
    if tail > alarms:
        return None
    call = int((candidate - reference).argmax())
    element = int((scores.foreign[1, call] & ~scores.foreign[0, call]).argmax())
    index = tuple(map(int, np.unravel_index(draws.places.flat[element], draws.value.shape)))
    actual = f"{draws.candidate[call, element]:.7g}"
    message = (
        f"{candidate.sum()} draws are values that the reference never gave in {len(draws.pilot)} calls, "
        f"against {reference.sum()} of its own later draws; one is {actual} at {list(index)}"
    )
    return replace(
        whole("distribution", name, message), index=index, count=int(candidate.sum()), actual=actual
    )


def _binomial(trials: int, heads: int) -> float:
    ways = math.lgamma(trials + 1) - math.lgamma(heads + 1) - math.lgamma(trials - heads + 1)
    return math.exp(ways - trials * math.log(2))


def _power(scores: dict[str, _Scores], alarms: float) -> str:
    """For the result that shows least: the change in an even chance that would be found 9 times in 10."""
    pooled, single = 0.0, 0.0
    for one in scores.values():
        calls, elements = one.below.shape[1:]
        events = one.below[0] < 0.5
        # Elements that the reference draws together count as fewer.
        together = max(1.0, float(events.sum(-1).var() / max(events.var(0).sum(), 1e-9)))
        pooled = max(
            pooled, (_limit(alarms, 1) + NINE_IN_TEN) * math.sqrt(0.5 * together / (calls * elements))
        )
        single = max(single, (_limit(alarms, elements) + NINE_IN_TEN) * math.sqrt(0.5 / calls))
    return f"a probability that is off by {pooled:.2g} in all elements, or by {single:.2g} in one"
