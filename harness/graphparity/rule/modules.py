"""The rule for one module: its error on its own input, over the plain module's error on that input.

Both errors are distances from the plain module at higher precision. docs/rule.md has the measurements.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphparity.base.trace import Bools, Floats, Ints


@dataclass(frozen=True)
class _Rounding:
    unit: float  # the last place of a value near 1
    slack: float = 1.0  # multiplies the plain module's error


# In float32 the order of a sum outweighs the last rounding, and each kernel has its own order.
_ROUNDINGS = {
    "bfloat16": _Rounding(2.0**-7),
    "float16": _Rounding(2.0**-10),
    "float32": _Rounding(2.0**-19, 4),
}
# The relative error of two roundings. No module is held to less, even one that the plain model gets exactly.
_FLOOR_UNITS = 0.3
# A rotary angle is a float32 product at any precision, so it is only known to this, times the position.
_ANGLE_ERROR = 2.0**-24
# A trained model's first token has a few huge activations. Its error is then one draw, not a mean of many.
_FIRST_TOKEN = 4.0
_HUGE_SHARE = 0.5  # of the length of the true output

# Each limit is its first number for many tokens, plus its second over the root of their count.
_RATIO = (2.2, 6.0)
_COLUMN_RATIO = (6.0, 18.0)
# A constant that is rounded to the dtype may be half a unit off, and so scale all that it meets.
_BIAS_UNITS, _BIAS_NOISES = 0.7, 3.0

# Two scores may swap if they are within this many times the plain module's error in a score,
_TIE_WOBBLES = 6.0
# or within this many units of the range of the scores, as when a float32 router is run in half precision.
_TIE_UNITS = 1.0

# A difference is undone if adding it to the plain model leaves that this much further from the candidate.
_UNDONE = 1.1
# It is idle if it moves an enclosing module at most this many times as far as rounding does, and has shrunk
# by this factor on the way.
_IDLE = 3.0

Clause = Literal["token", "step", "phase", "column", "size", "scale"]


@dataclass(frozen=True, eq=False)
class Outputs:
    """One output of one module, on the inputs that the candidate's module was given."""

    candidate: Floats  # [tokens, width]
    plain: Floats  # [tokens, width]
    wide: Floats  # [tokens, width] the plain module at higher precision
    calls: Ints  # [tokens] which call of the model
    positions: Ints  # [tokens]
    decoded: Bools  # [tokens]
    by_scale: Floats | None = None  # [tokens, width] the slope of `wide` in the log of the attention scale


@dataclass(frozen=True, eq=False)
class Figure:
    """What one clause measured on some of the tokens."""

    clause: Clause
    tokens: Ints
    value: float  # a ratio to the plain module's error; for a size or a scale, a signed share
    limit: float
    column: int | None = None

    @property
    def margin(self) -> float:
        return abs(self.value) / self.limit


@dataclass(frozen=True, eq=False)
class Weighed:
    ratios: Floats  # [tokens] the candidate's error over the plain module's
    noise: Floats  # [tokens] the plain module's error, with its floors
    figures: tuple[Figure, ...]


def weigh(outputs: Outputs, precision: str) -> Weighed:
    """Every clause's figure, for prefill and decode apart. `plain` and `wide` must be finite."""
    rounding, wide = _ROUNDINGS[precision], outputs.wide
    error = np.nan_to_num(outputs.candidate - wide, nan=1e30, posinf=1e30, neginf=-1e30)
    plain_error = rounding.slack * (outputs.plain - wide)
    size = _norms(wide)
    size = np.where(size > 0, size, size.max() or 1.0)
    own = _norms(plain_error) / size
    floor = np.maximum(_FLOOR_UNITS * rounding.unit, _ANGLE_ERROR * outputs.positions)
    # One token's error may be small by luck, so none is held to less than the median token's.
    is_sink = (outputs.positions == 0) & (np.abs(wide).max(axis=1) > _HUGE_SHARE * size)
    least = np.maximum(np.median(own), floor) * np.where(is_sink, _FIRST_TOKEN, 1)
    noise = size * np.maximum(own, least)
    ratios = _norms(error) / noise
    directions: dict[Clause, Floats | None] = {"size": wide, "scale": outputs.by_scale}
    figures: list[Figure] = []
    for phase in (np.flatnonzero(outputs.decoded == decoded) for decoded in np.unique(outputs.decoded)):
        figures += _ratio_figures(ratios, phase, outputs.calls[phase])
        allowed = np.maximum(np.abs(plain_error[phase]), floor[phase, None] * np.abs(wide[phase]))
        figures.append(_column_figure(error[phase], allowed, noise[phase], phase))
        for clause, direction in directions.items():
            if direction is not None and direction[phase].any():
                along = (each[phase] / noise[phase, None] for each in (direction, error, plain_error))
                figures.append(Figure(clause, phase, *_bias(*along, unit=rounding.unit)))
    return Weighed(ratios, noise, tuple(figures))


def _ratio_figures(ratios: Floats, phase: Ints, calls: Ints) -> Iterator[Figure]:
    """All of a phase's tokens, each call's, and the worst alone: an error in a few is not diluted."""
    groups: list[tuple[Clause, Ints]] = [("phase", phase), ("token", phase[[ratios[phase].argmax()]])]
    groups += [("step", phase[calls == call]) for call in np.unique(calls)]
    return (Figure(clause, each, rms(ratios[each]), _limit(_RATIO, len(each))) for clause, each in groups)


def _column_figure(error: Floats, allowed: Floats, noise: Floats, phase: Ints) -> Figure:
    ours, theirs = (np.square(each / noise[:, None]).mean(axis=0) for each in (error, allowed))
    ratios = np.sqrt(ours / np.maximum(theirs, 1 / len(theirs)))
    return Figure(
        "column", phase, float(ratios.max()), _limit(_COLUMN_RATIO, len(phase)), int(ratios.argmax())
    )


def _bias(direction: Floats, error: Floats, plain_error: Floats, *, unit: float) -> tuple[float, float]:
    """How much of `direction` the error holds, and its limit. Rounding has no direction."""
    weight = np.square(direction).sum()
    ours, theirs = ((each * direction).sum() / weight for each in (error, plain_error))
    return float(ours), float(_BIAS_UNITS * unit + abs(theirs) + _BIAS_NOISES / weight**0.5)


def near_ties(gaps: Floats, wobbles: Floats, swapped: Bools, precision: str) -> Bools:
    """The tokens for which rounding may choose other experts. Both are shares of the scores' range.

    A token's own wobble is one draw. One that is seen to have `swapped` may have met the worst of any token.
    """
    wobble = np.maximum(wobbles, np.median(wobbles))
    near: Bools = gaps <= np.maximum(_TIE_WOBBLES * wobble, _TIE_UNITS * _ROUNDINGS[precision].unit)
    near |= swapped & (gaps <= wobbles.max())
    return near


def is_undone(error: Floats, effect: Floats) -> bool:
    """Whether an enclosing module's `error` lacks the `effect` that a difference inside should have on it."""
    return bool(np.median(_over(_norms(error - effect), _norms(error))) > _UNDONE)


def is_idle(ratio: float, effect: Floats, effect_of_rounding: Floats) -> bool:
    """Whether a difference of `ratio` roundings does nothing to an enclosing module, as a bias on keys."""
    left = float(np.median(_over(_norms(effect), _norms(effect_of_rounding))))
    return left <= _IDLE and _IDLE * max(left, 1.0) <= ratio


def rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _limit(terms: tuple[float, float], tokens: int) -> float:
    return float(terms[0] + terms[1] / tokens**0.5)


def _norms(vectors: Floats) -> Floats:
    norms: Floats = np.sqrt(np.einsum("tw,tw->t", vectors, vectors))
    return norms


def _over(above: Floats, below: Floats) -> Floats:
    return above / np.maximum(below, 1e-30)
