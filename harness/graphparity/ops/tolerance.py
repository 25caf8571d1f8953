"""How far a float may be from its reference.

The measured tolerance gives each element a *unit*: the error that rounding alone could cause there. It
follows the element's size, and its *reach*, which is how far it moves when every number that went into it
moves by a factor of one. So a small element beside huge ones is judged as strictly as they are, and a sum
that cancels is judged by the size of its terms.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from graphparity.stats import constants
from graphparity.stats.limit import rms
from graphparity.trace import Floats


@dataclass(frozen=True)
class Format:
    roundoff: float  # the largest relative error of one rounding
    tiny: float  # the largest absolute one, next to zero


@dataclass(frozen=True)
class FixedTolerance:
    rtol: float
    atol: float

    def __str__(self) -> str:
        return f"fixed, rtol {self.rtol:g} and atol {self.atol:g}"


STRICT = FixedTolerance(constants.STRICT_RTOL, constants.STRICT_ATOL)


@dataclass(frozen=True)
class Arithmetic:
    """What is known of how one tensor was computed."""

    format: Format
    coarsest: float  # the largest roundoff among the dtypes that the reference used
    length: int  # how many terms one element may be the sum of

    @property
    def is_half(self) -> bool:
        return self.coarsest > constants.ACCUMULATOR_ROUNDOFF


@dataclass(frozen=True, eq=False)
class Errors:
    """The errors and limits of one tensor's finite elements, flattened."""

    errors: Floats
    limits: Floats
    rms_ratio: float = 0.0  # the pooled error over its limit
    ties: int = 0
    is_coarse: bool = False

    @property
    def ratios(self) -> Floats:
        return np.where(self.errors > 0, self.errors / self.limits, 0.0)

    @property
    def margin(self) -> float:
        return max(float(self.ratios.max(initial=0)), self.rms_ratio)


def fixed_errors(expected: Floats, actual: Floats, tolerance: FixedTolerance) -> Errors:
    return Errors(np.abs(actual - expected), tolerance.atol + tolerance.rtol * np.abs(expected))


def last_place_errors(expected: Floats, actual: Floats, arithmetic: Arithmetic) -> Errors:
    """Errors against a limit of a few roundings. It needs no oracle, and is stricter than the measured."""
    size = np.abs(expected)
    return _in_units(
        np.abs(actual - expected), _units(size, size, arithmetic), constants.WORST_FLOOR, constants.RMS_FLOOR
    )


def unmeasured_errors(expected: Floats, actual: Floats, arithmetic: Arithmetic) -> Errors:
    size = np.abs(expected)
    units = constants.UNMEASURED_ALLOWANCE * _units(size, _scale(size, None), arithmetic)
    return _in_units(np.abs(actual - expected), units, constants.WORST_FLOOR, constants.RMS_FLOOR)


def measured_errors(
    expected: Floats, actual: Floats, exact: Floats, reach: Floats, arithmetic: Arithmetic
) -> Errors:
    exact = np.where(np.isfinite(exact), exact, expected)
    size = np.abs(expected)
    scale = _scale(size, np.where(np.isfinite(reach), reach, 0.0))
    units = _units(size, scale, arithmetic)
    # If all of it cancels, only its terms' size is left.
    if rms(exact) <= constants.ACCUMULATOR_ROUNDOFF * rms(scale):
        units = np.maximum(units, arithmetic.format.roundoff * scale)

    noise = np.abs(expected - exact)
    explained = noise <= constants.EXPLAINED_UNITS * (arithmetic.coarsest * scale + units)
    errors = np.where(actual == expected, 0.0, np.abs(actual - np.where(explained, exact, expected)))
    # Half precision may put the reference on the wrong side of a jump, and the candidate on the right one.
    near_exact = np.abs(actual - exact) <= constants.WORST_FLOOR * arithmetic.coarsest * np.abs(exact)
    ties = ~explained & near_exact & (errors > constants.WORST_FLOOR * units)
    ties &= arithmetic.is_half and ties.sum() <= max(1, constants.MAX_TIE_SHARE * ties.size)

    own = (noise / units)[explained]
    for_worst, for_rms = (
        constants.HALF_PRECISION_MULTIPLES if arithmetic.is_half else constants.FULL_PRECISION_MULTIPLES
    )
    worst = max(constants.WORST_FLOOR, for_worst * float(own.max(initial=0)))
    pooled = max(constants.RMS_FLOOR, for_rms * rms(own))
    if errors.size == 1 and not arithmetic.is_half:  # nothing averages, so a sum's order counts in full
        pooled = max(pooled, worst / float(constants.FEW_ELEMENTS.over(1)))
    found = _in_units(np.where(ties, 0.0, errors), units, worst, pooled, int(ties.sum()))
    # A few elements say little, so they get the benefit of a second look.
    ordinary = max(1.0, constants.COARSE_MULTIPLE * constants.SECOND_LOOK.over(errors.size)) * rms(own)
    return replace(found, is_coarse=arithmetic.is_half and rms(found.errors / units) > ordinary)


def coarseness(expected: Floats, actual: Floats, exact: Floats) -> float:
    """How many times as far off as the reference a result is, less what chance could add."""
    usable = np.isfinite(expected) & np.isfinite(actual) & np.isfinite(exact)
    expected, actual, exact = expected[usable], actual[usable], exact[usable]
    if not (expected != exact).any():
        return 0.0
    size = np.maximum(np.abs(exact), rms(exact) or 1.0)
    return (
        rms((actual - exact) / size)
        / rms((expected - exact) / size)
        / float(constants.FEW_ELEMENTS.over(exact.size))
    )


def accumulated_error(
    expected: Floats, actual: Floats, exact: Floats, reach: Floats, roundoff: float
) -> float:
    """The rms error over what rounding a sum's terms could cause. Rounding its running total gives over 1."""
    with np.errstate(all="ignore"):
        units = roundoff * _scale(np.abs(exact), np.where(np.isfinite(reach), reach, 0.0))
        own, errors = np.abs(expected - exact) / units, np.abs(actual - exact) / units
    usable = np.isfinite(own) & np.isfinite(errors)
    return rms(errors[usable]) / max(
        constants.ACCUMULATED_FLOOR, constants.HALF_PRECISION_MULTIPLES[0] * rms(own[usable])
    )


def _scale(size: Floats, reach: Floats | None) -> Floats:
    """The size of what each element was computed from."""
    if reach is not None and reach.any():
        # Each reach is estimated from a few samples, so a low one is drawn toward the others.
        return np.maximum(size, np.clip(np.median(reach), reach, constants.LOW_REACH * reach))
    # Failing that, take the tensor's usual size, leaving out such giants as a mask's -1e9.
    nonzero = size[size > 0]
    return np.maximum(
        size, rms(nonzero[nonzero < constants.GIANT * np.quantile(nonzero, 0.1)]) if nonzero.size else 0
    )


def _units(size: Floats, scale: Floats, arithmetic: Arithmetic) -> Floats:
    form = arithmetic.format
    # In the stored precision an ill-conditioned op gets no allowance beyond what its reference shows.
    # A lone element has no neighbours to tell how large its terms were.
    stored = np.minimum(scale, np.maximum(size, rms(size)) * (1 + constants.LONE_ELEMENT / size.size**2))
    roundings = max(constants.ACCUMULATOR_ROUNDINGS, math.sqrt(min(arithmetic.length, constants.LONGEST_SUM)))
    # Cancellation against a constant, as in 1 + erf(x), leaves an absolute error that no reach shows.
    constant = constants.ACCUMULATOR_ROUNDINGS * min(1.0, float(size.max()))
    accumulated = min(form.roundoff, constants.ACCUMULATOR_ROUNDOFF) * roundings * scale
    return (
        form.roundoff * stored
        + accumulated
        + min(form.roundoff, constants.ACCUMULATOR_ROUNDOFF) * constant
        + form.tiny
    )


def _in_units(errors: Floats, units: Floats, worst: float, pooled: float, ties: int = 0) -> Errors:
    return Errors(
        errors,
        worst * units,
        float(rms(errors / units) / (pooled * constants.FEW_ELEMENTS.over(errors.size))),
        ties,
    )
