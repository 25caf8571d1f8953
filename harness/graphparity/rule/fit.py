"""A fault has a direction, and rounding has none. So a side's errors are fitted along the likely ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.check import Finding, Fit
from graphparity.base.trace import Bools, Floats, Ints, Trace
from graphparity.rule import noise, tolerance
from graphparity.rule.likely_errors import LIKELY_ERRORS, TEMPERATURE, made
from graphparity.rule.tolerance import PRECISIONS, Measured

_TINY = 1e-30
# A fit that would miss a relative error of this size is left out: so large a one is not in line with a small.
_BLIND = 0.5
# Any gross error fits every direction a little.
_TELLING = 0.25


@dataclass(frozen=True)
class Fitted:
    """One side along one likely error, in units of that error."""

    name: str
    size: float
    excess: float  # how far that is from what rounding gives
    limit: float  # for the excess
    smallest: float  # the least relative error that would be found, in either direction
    explains: float  # the share of the side's squared error

    def finding(self) -> Finding:
        error = LIKELY_ERRORS[self.name]
        way = "high" if self.size > 0 else "low"
        as_if = error.whole or f"the {self.name} were {abs(self.size) * error.size:.1%} too {way}"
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
    fits = {
        name: _of_rounding([_terms(anchor, rows, effect, *each) for each in errors], starts)
        for name, effect in _effects(anchor, names, rows).items()
    }
    return replace(measured, anchor=anchor, noise=replace(measured.noise, fits=fits))


def _of_rounding(runs: Sequence[tuple[Floats, Floats]], starts: Ints) -> Fit:
    products = np.array([np.add.reduceat((x * z).sum(axis=1), starts) for x, z in runs])  # [runs, stretches]
    weights = np.add.reduceat(np.square(runs[0][0]).sum(axis=1), starts) + _TINY
    # Rounding has a small bias of its own, and a kernel that rounds less has less of it.
    bias = float(products.sum(axis=1).mean() / weights.sum())
    scatter = float(np.sqrt(np.square(products).sum(axis=1).mean() / weights.sum()))
    # An error that only far positions feel rests on a few requests, however many there are.
    samples = len(runs) / np.square(weights / weights.sum()).sum()
    doubt = float(np.sqrt(1 + tolerance.FIT_SAMPLES / samples))
    return Fit(min(bias, 0.0), max(bias, 0.0), max(1.0, scatter) * doubt)


def fit(measured: Measured, rows: Ints, errors: Floats, seen: Bools) -> list[Fitted]:
    """Fit a side's errors at these steps. The fit that explains most of them comes first."""
    found, pooled = [], measured.noise
    coarseness = 2.0 ** (PRECISIONS["bfloat16"].fraction_bits - PRECISIONS[pooled.precision].fraction_bits)
    for name, effect in _effects(measured.anchor, made(pooled.fits), rows).items():
        rounding, error = pooled.fits[name], LIKELY_ERRORS[name]
        x, z = _terms(measured.anchor, rows, effect, errors, seen)
        weight, product = float(np.square(x).sum()) + _TINY, float((x * z).sum())
        excused = error.excused / error.size * (1.0 if error.whole else coarseness)
        limit = max(tolerance.FIT_MULTIPLE * rounding.scatter / weight**0.5, excused)
        smallest, size = (limit + max(rounding.high, -rounding.low)) * error.size, product / weight
        if smallest < (1.0 if error.whole else _BLIND):
            excess = max(size - rounding.high, 0.0 if error.whole else rounding.low - size, 0.0)
            explains = product * size / (float(np.square(z).sum()) + _TINY)
            found.append(Fitted(name, size, excess, limit, smallest, explains))
    return sorted(found, key=lambda each: -each.explains)


def diagnosis(fits: Sequence[Fitted], alone: bool) -> list[Finding]:
    """The best fit that is over its limit. Beside other findings, only one that explains them is told."""
    over = [each for each in fits if each.excess > each.limit and (alone or each.explains >= _TELLING)]
    return [each.finding() for each in over[:1]]


def _effects(anchor: Trace, names: list[str], rows: Ints) -> dict[str, Floats]:
    """What each likely error does to the probes. Scaling the logits scales them all, and needs no run."""
    assert anchor.effects is not None and anchor.probe_logprobs is not None
    scaled = np.nan_to_num(anchor.probe_logprobs[rows], neginf=0) * LIKELY_ERRORS[TEMPERATURE].size
    return dict(zip([*names, TEMPERATURE], [*anchor.effects[rows].swapaxes(0, 1), scaled], strict=True))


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
