"""Where rounding is coarse, a few steps are chaotic. So each has its own noise, and the rest stay sharp."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphparity.base.check import Finding, Level
from graphparity.base.trace import Floats, Ints, Trace
from graphparity.rule import noise, tolerance
from graphparity.rule.align import Pairs
from graphparity.rule.tolerance import PRECISIONS, Measured


def with_step_noise(measured: Measured, reference: Trace, reruns: Sequence[Trace]) -> Measured:
    """Add each step's noise: the rms of its probes' distances from the oracle, in all these runs."""
    anchor, pooled, probes = measured.anchor, measured.noise, reference.top_ids
    rows, runs = np.arange(len(probes)), (reference, *reruns)
    errors = np.array([noise.step_rms(*noise.probe_errors(anchor, rows, run, rows, probes)) for run in runs])
    each = np.sqrt(np.square(errors).mean(axis=0))
    floors = tolerance.ROUNDING_ULPS * noise.last_place(anchor, pooled.precision)
    each = np.maximum(each, np.maximum(np.median(each), floors))
    each *= max(1.0, noise.rms(errors[0] / each))  # an engine may round more coarsely than the reruns do
    # A step that is chaotic may happen to be quiet in the reference itself.
    anywhere = noise.measure_noise(anchor, runs, probes, pooled.precision, pooled.source).levels
    levels = {
        name: Level(level.rms, anywhere.get(name, level).worst) for name, level in pooled.levels.items()
    }
    return replace(
        measured, anchor=replace(anchor, noise=each), noise=replace(pooled, levels=levels, runs=len(runs))
    )


def lasting_errors(measured: Measured, errors: Floats, pairs: Pairs) -> list[Finding]:
    """The rms of each step's error over its noise, for the request nearest its limit and for the run."""
    assert measured.anchor.noise is not None
    with np.errstate(over="ignore"):
        squares = np.square(errors / measured.anchor.noise[pairs.reference_rows])
    counts = np.bincount(pairs.requests)
    means = np.sqrt(np.bincount(pairs.requests, squares) / np.maximum(counts, 1))
    limits = _limit(measured, np.maximum(counts, 1))
    request = int(np.where(counts > 1, means / limits, 0.0).argmax())
    found = []
    if counts[request] > 1:
        own = np.flatnonzero(pairs.requests == request)
        message = f"over this request's {len(own)} steps, the error stays too many times each step's noise"
        step = int(pairs.steps[own[squares[own].argmax()]])
        found.append(
            Finding(
                "request-drift",
                message,
                request,
                step,
                error=float(means[request]),
                limit=float(limits[request]),
            )
        )
    worst = int(squares.argmax())
    message = (
        f"over all {len(pairs)} steps, the error is too many times each step's noise; this step is worst"
    )
    place = int(pairs.requests[worst]), int(pairs.steps[worst])
    limit = float(_limit(measured, np.array(len(pairs))))
    return [*found, Finding("drift", message, *place, error=float(np.sqrt(squares.mean())), limit=limit)]


def _limit(measured: Measured, steps: Ints) -> Floats:
    pooled = measured.noise
    multiple = PRECISIONS[pooled.precision].rms_multiple + tolerance.REQUEST_SCATTER / np.sqrt(steps)
    return np.asarray(noise.widening(pooled.steps * pooled.runs) * multiple)
