"""How far a float may be from its reference. docs/ops.md has the measurements behind these constants.

The measured tolerance gives each element a *unit*: the error that rounding alone could cause there. It
follows the element's size, and its *reach*, which is how far it moves when every number that went into it
moves by a factor of one. So a small element beside huge ones is judged as strictly as they are, and a sum
that cancels is judged by the size of its terms.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Kernels accumulate in float32 at least, whatever they store.
ACCUMULATOR_ROUNDOFF = 2.0**-24
# Roundings allowed in the accumulator: a few for any op, and the root of the length for a long plain sum.
ACCUMULATOR_ROUNDINGS = 6.0
LONGEST_SUM = 2**16

# The limits, in units, however quiet the reference was. One correct rounding has an rms of up to 0.42.
WORST_FLOOR, RMS_FLOOR = 4.0, 0.8
# The limits as multiples of the reference's own error: for the worst element, and for the rms.
FULL_PRECISION_MULTIPLES = (10.0, 10.0)
HALF_PRECISION_MULTIPLES = (3.0, 2.0)

# Further than this from the oracle, the reference is not rounding: it jumped, or it depends on its dtype.
# Such an element is compared with the reference itself, and widens no limit.
EXPLAINED_UNITS = 16.0
MAX_TIE_SHARE = 0.25

# A half-precision accumulator is this many times as far off as its reference, and fails on sums that cancel.
# Partial sums that are each rounded once stay below it, and a running sum of 8 steps does not.
COARSE_MULTIPLE = 1.85
# There, the rms error in roundings of the terms. Rounding each term a few times gives up to 0.6.
ACCUMULATED_FLOOR = 1.0

# With no oracle, both sides' errors add up and neither is known.
UNMEASURED_ALLOWANCE = 3.0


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


STRICT = FixedTolerance(rtol=1e-5, atol=1e-8)


@dataclass(frozen=True)
class Arithmetic:
    """What is known of how one tensor was computed."""

    format: Format
    coarsest: float  # the largest roundoff among the dtypes that the reference used
    length: int  # how many terms one element may be the sum of

    @property
    def is_half(self) -> bool:
        return self.coarsest > ACCUMULATOR_ROUNDOFF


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
    return _in_units(np.abs(actual - expected), _units(size, size, arithmetic), WORST_FLOOR, RMS_FLOOR)


def unmeasured_errors(expected: Floats, actual: Floats, arithmetic: Arithmetic) -> Errors:
    size = np.abs(expected)
    units = UNMEASURED_ALLOWANCE * _units(size, _scale(size, None), arithmetic)
    return _in_units(np.abs(actual - expected), units, WORST_FLOOR, RMS_FLOOR)


def measured_errors(
    expected: Floats, actual: Floats, exact: Floats, reach: Floats, arithmetic: Arithmetic
) -> Errors:
    exact = np.where(np.isfinite(exact), exact, expected)
    size = np.abs(expected)
    scale = _scale(size, np.where(np.isfinite(reach), reach, 0.0))
    units = _units(size, scale, arithmetic)
    if _rms(exact) <= ACCUMULATOR_ROUNDOFF * _rms(
        scale
    ):  # all of it cancels, and leaves only its terms' size
        units = np.maximum(units, arithmetic.format.roundoff * scale)

    noise = np.abs(expected - exact)
    explained = noise <= EXPLAINED_UNITS * (arithmetic.coarsest * scale + units)
    errors = np.where(actual == expected, 0.0, np.abs(actual - np.where(explained, exact, expected)))
    # Half precision may put the reference on the wrong side of a jump, and the candidate on the right one.
    near_exact = np.abs(actual - exact) <= WORST_FLOOR * arithmetic.coarsest * np.abs(exact)
    ties = ~explained & near_exact & (errors > WORST_FLOOR * units)
    ties &= arithmetic.is_half and ties.sum() <= max(1, MAX_TIE_SHARE * ties.size)

    own = (noise / units)[explained]
    for_worst, for_rms = HALF_PRECISION_MULTIPLES if arithmetic.is_half else FULL_PRECISION_MULTIPLES
    worst = max(WORST_FLOOR, for_worst * float(own.max(initial=0)))
    rms = max(RMS_FLOOR, for_rms * _rms(own))
    found = _in_units(np.where(ties, 0.0, errors), units, worst, rms, int(ties.sum()))
    # A few elements say little, so they get the benefit of a second look.
    ordinary = max(1.0, COARSE_MULTIPLE * (1 - 2 / math.sqrt(errors.size))) * _rms(own)
    return replace(found, is_coarse=arithmetic.is_half and _rms(found.errors / units) > ordinary)


def coarseness(expected: Floats, actual: Floats, exact: Floats) -> float:
    """How many times as far off as the reference a result is, less what chance could add."""
    usable = np.isfinite(expected) & np.isfinite(actual) & np.isfinite(exact)
    expected, actual, exact = expected[usable], actual[usable], exact[usable]
    if not (expected != exact).any():
        return 0.0
    size = np.maximum(np.abs(exact), _rms(exact) or 1.0)
    return _rms((actual - exact) / size) / _rms((expected - exact) / size) / (1 + 1 / math.sqrt(exact.size))


def accumulated_error(
    expected: Floats, actual: Floats, exact: Floats, reach: Floats, roundoff: float
) -> float:
    """The rms error over what rounding a sum's terms could cause. Rounding its running total gives over 1."""
    with np.errstate(all="ignore"):
        units = roundoff * _scale(np.abs(exact), np.where(np.isfinite(reach), reach, 0.0))
        own, errors = np.abs(expected - exact) / units, np.abs(actual - exact) / units
    usable = np.isfinite(own) & np.isfinite(errors)
    return _rms(errors[usable]) / max(ACCUMULATED_FLOOR, HALF_PRECISION_MULTIPLES[0] * _rms(own[usable]))


def _scale(size: Floats, reach: Floats | None) -> Floats:
    """The size of what each element was computed from."""
    if reach is not None and reach.any():
        # Each reach is estimated from a few samples, so a low one is drawn toward the others.
        return np.maximum(size, np.clip(np.median(reach), reach, 4 * reach))
    # Failing that, take the tensor's usual size, leaving out such giants as a mask's -1e9.
    nonzero = size[size > 0]
    return np.maximum(size, _rms(nonzero[nonzero < 1000 * np.quantile(nonzero, 0.1)]) if nonzero.size else 0)


def _units(size: Floats, scale: Floats, arithmetic: Arithmetic) -> Floats:
    form = arithmetic.format
    # In the stored precision an ill-conditioned op gets no allowance beyond what its reference shows.
    # A lone element has no neighbours to tell how large its terms were.
    stored = np.minimum(scale, np.maximum(size, _rms(size)) * (1 + 4 / size.size**2))
    roundings = max(ACCUMULATOR_ROUNDINGS, math.sqrt(min(arithmetic.length, LONGEST_SUM)))
    # Cancellation against a constant, as in 1 + erf(x), leaves an absolute error that no reach shows.
    constant = ACCUMULATOR_ROUNDINGS * min(1.0, float(size.max()))
    accumulated = min(form.roundoff, ACCUMULATOR_ROUNDOFF) * roundings * scale
    return (
        form.roundoff * stored + accumulated + min(form.roundoff, ACCUMULATOR_ROUNDOFF) * constant + form.tiny
    )


def _in_units(errors: Floats, units: Floats, worst: float, rms: float, ties: int = 0) -> Errors:
    small_sample = 1 + 1 / math.sqrt(errors.size)
    return Errors(errors, worst * units, _rms(errors / units) / (rms * small_sample), ties)


def _rms(values: Floats) -> float:
    """The rms, scaled first: squares overflow above 1e154, and an infinite unit would forgive anything."""
    largest = float(np.abs(values).max(initial=0))
    return (
        largest * float(np.sqrt(np.mean(np.square(values / largest)))) if 0 < largest < math.inf else largest
    )
