"""A fault has a direction, and rounding has none. So a side's errors are fitted along the likely ones."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.judgement import Finding, Fit
from graphparity.base.precisions import QUANTIZED
from graphparity.stats import constants, noise
from graphparity.stats.noise import Measured
from graphparity.trace import Bools, Floats, Ints, Trace

_TINY = 1e-30


@dataclass(frozen=True)
class Fitted:
    """One side along one likely error, in units of that error."""

    name: str
    size: float
    excess: float  # how far that is from what rounding gives
    limit: float  # for the excess
    smallest: float  # the least relative error that would be found, in either direction
    explains: float  # the share of the side's squared error
    is_excused: bool = False  # its limit is that of a rounded constant, which is wider than its scatter's

    def finding(self) -> Finding:
        error = constants.LIKELY_ERRORS[self.name]
        way = "high" if self.size > 0 else "low"
        with np.errstate(over="ignore"):
            off = np.power(1 + error.size, self.size) - 1 if error.compounds else self.size * error.size
        as_if = (
            error.whole
            or f"the {self.name} were {f'{abs(off):.1%}' if -0.995 < off < 1000 else 'far'} too {way}"
        )
        message = (
            f"behaves as if {as_if}; that resembles {self.explains:.0%} of its error, and proves no cause"
        )
        sizes = {"error": self.excess * error.size, "limit": self.limit * error.size}
        return Finding("likely-error", message, place="over all steps", **sizes)  # type: ignore[arg-type]


def with_fits(
    measured: Measured, runs: Sequence[Trace], altered: Mapping[str, Trace], starts: Ints
) -> Measured:
    """Add what each likely error does to the probes, and what fit these right runs get along it.

    `starts` are the first rows of the stretches of steps that share their rounding, as a request's do.
    """
    anchor, probes = measured.anchor, runs[0].top_ids
    rows = np.arange(len(probes))
    names = made(altered)
    moves = [noise.probe_errors(anchor, rows, altered[name], rows, probes)[0] for name in names]
    stacked = np.nan_to_num(np.reshape(moves, (-1, *probes.shape)).swapaxes(0, 1), posinf=0, neginf=0)
    # As a file keeps them, so that a stored baseline gives the same verdict.
    anchor = replace(anchor, effects=stacked.clip(-1e4, 1e4).astype(np.float16).astype(float))
    errors = [noise.probe_errors(anchor, rows, run, rows, probes) for run in runs]
    is_quantized = measured.noise.precision in QUANTIZED
    fits = {
        name: _of_rounding([_terms(anchor, rows, effect, *each) for each in errors], starts, is_quantized)
        for name, effect in _effects(anchor, names, rows).items()
    }
    return replace(measured, anchor=anchor, noise=replace(measured.noise, fits=fits))


def _of_rounding(runs: Sequence[tuple[Floats, Floats]], starts: Ints, is_quantized: bool) -> Fit:
    products = np.array([np.add.reduceat((x * z).sum(axis=1), starts) for x, z in runs])  # [runs, stretches]
    weights = np.add.reduceat(np.square(runs[0][0]).sum(axis=1), starts) + _TINY
    # Rounding has a small bias of its own, and a kernel that rounds less has less of it.
    bias = float(products.sum(axis=1).mean() / weights.sum())
    scatter = float(np.sqrt(np.square(products).sum(axis=1).mean() / weights.sum()))
    # An error that only far positions feel rests on a few requests, however many there are.
    samples = len(runs) / np.square(weights / weights.sum()).sum()
    scatter = known_from(samples, max(1.0, scatter))
    if is_quantized:  # every request meets the same rounded weights, so only whole runs are independent
        scatter = max(
            scatter, known_from(len(runs), float(products.sum(axis=1).std(ddof=1) / weights.sum() ** 0.5))
        )
    return Fit(min(bias, 0.0), max(bias, 0.0), scatter)


def known_from(samples: float, scatter: float) -> float:
    """The most that a scatter may be, if so few samples showed it."""
    return scatter * float(np.sqrt(1 + constants.FIT_SAMPLES / samples))


def fit(name: str, weight: float, product: float, squares: float, rounding: Fit, precision: str) -> Fitted:
    """The one fit, from the sums of effect times effect, effect times error, and error times error."""
    error, size = constants.LIKELY_ERRORS[name], product / weight
    bits = min(constants.PRECISIONS[precision].fraction_bits, constants.PRECISIONS["float16"].fraction_bits)
    coarseness = 1.0 if error.whole else 2.0 ** (constants.PRECISIONS["bfloat16"].fraction_bits - bits)
    scattered = constants.FIT_MULTIPLE * rounding.scatter / weight**0.5
    limit = max(scattered, error.excused / error.size * coarseness)
    excess = max(size - rounding.high, 0.0 if error.whole else rounding.low - size, 0.0)
    smallest = (limit + max(rounding.high, -rounding.low)) * error.size
    return Fitted(
        name, size, excess, limit, smallest, product * size / (squares + _TINY), bool(limit > scattered)
    )


def fit_steps(measured: Measured, rows: Ints, errors: Floats, seen: Bools) -> Iterator[Fitted]:
    """Fit a side's errors at these steps along each likely error that they could show."""
    pooled = measured.noise
    for name, effect in _effects(measured.anchor, made(pooled.fits), rows).items():
        x, z = _terms(measured.anchor, rows, effect, errors, seen)
        weight, product, squares = (float((a * b).sum()) for a, b in ((x, x), (x, z), (z, z)))
        found = fit(name, weight + _TINY, product, squares, pooled.fits[name], pooled.precision)
        error = constants.LIKELY_ERRORS[name]
        # Quantization hides a RoPE base that is off by half, but not one that is off tenfold.
        is_kept = error.compounds and pooled.precision in QUANTIZED
        if is_kept or found.smallest < (1.0 if error.whole else constants.BLIND_FIT):
            yield found


def made(names: Container[str]) -> list[str]:
    """Those of these errors whose effects are stored, in the order in which they are."""
    return [name for name in constants.LIKELY_ERRORS if name in names and name != constants.TEMPERATURE]


def diagnosis(fits: Sequence[Fitted], alone: bool) -> list[Finding]:
    """The best fit that is over its limit. Beside other findings, only one that explains them is told."""
    over = [
        each
        for each in fits
        if each.excess > each.limit and (alone or each.explains >= constants.TELLING_FIT)
    ]
    return [max(over, key=lambda each: each.explains).finding()] if over else []


def _effects(anchor: Trace, names: list[str], rows: Ints) -> dict[str, Floats]:
    """What each likely error does to the probes. Scaling the logits scales them all, and needs no run."""
    assert anchor.effects is not None and anchor.probe_logprobs is not None
    scaled = (
        np.nan_to_num(anchor.probe_logprobs[rows], neginf=0)
        * constants.LIKELY_ERRORS[constants.TEMPERATURE].size
    )
    return dict(
        zip([*names, constants.TEMPERATURE], [*anchor.effects[rows].swapaxes(0, 1), scaled], strict=True)
    )


def _terms(anchor: Trace, rows: Ints, effect: Floats, errors: Floats, seen: Bools) -> tuple[Floats, Floats]:
    """The effect and the errors in units of each step's noise, each less what all its probes share."""
    assert anchor.noise is not None and anchor.probe_logprobs is not None
    each = anchor.noise[rows, None]
    seen = seen & np.isfinite(errors) & np.isfinite(anchor.probe_logprobs[rows])

    def centred(values: Floats) -> Floats:
        kept = np.where(seen, values, 0.0) / each
        shared = kept.sum(axis=1, keepdims=True) / np.maximum(seen.sum(axis=1, keepdims=True), 1)
        return np.where(seen, kept - shared, 0.0)

    return centred(effect), centred(errors)
