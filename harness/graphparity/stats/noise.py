"""A tolerance, fixed or measured: distances between distributions, their noise, and the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphparity.base.judgement import Level, Noise
from graphparity.case import Case
from graphparity.stats import constants
from graphparity.stats.constants import (
    CHAOS_POWER,
    FEW_STEPS,
    FLOOR_ULPS,
    JUMP_ALLOWANCE,
    LIKELY_ERRORS,
    MOST_FOR_FEW_STEPS,
    PRECISIONS,
    RMS_FLOOR_ULPS,
    STEP_MULTIPLE,
    TEMPERATURE,
)
from graphparity.stats.limit import gap, rms
from graphparity.trace import Bools, Floats, Ints, Trace

STATISTICS = {
    "spread": "the probability-weighted spread of the top tokens' differences",
    "largest": "the largest difference among the top tokens",
    "vocabulary": "the mean log-probability of the whole vocabulary",
}


@dataclass(frozen=True)
class Fixed:
    atol: float = constants.DEFAULT_ATOL
    decode_atol: float = 2 * constants.DEFAULT_ATOL
    exact: bool = False  # the top tokens are compared too, and not only the chosen ones


@dataclass(frozen=True, eq=False)
class RouteNoise:
    """How far rounding moves the scores behind the anchor's routes."""

    tied: Bools  # [tokens, layers] whether a right run may choose other experts there
    noise: Floats | None = None  # shaped like `Routes.lead`; a file does not keep it
    # [steps] where the oracle has followed a candidate's routes, and the reference's numbers do not hold.
    rerouted: Bools | None = None


@dataclass(frozen=True)
class Measured:
    """A measured tolerance: the candidate may differ from the anchor by a multiple of the noise."""

    anchor: Trace  # the oracle on the reference's tokens and probes; failing that, the reference
    noise: Noise
    strict_prefill: bool = False
    oracle_provenance: dict[str, Any] = field(default_factory=dict)
    routing: RouteNoise | None = None  # where the anchor has routes


Tolerance = Fixed | Measured


def fixed_tolerance(case: Case) -> Fixed | None:
    """The fixed tolerance that the case asks for, if it asks for one."""
    if case.exact:
        return Fixed(0.0, 0.0, exact=True)
    if case.atol is None and case.decode_atol is None:
        return None
    atol = constants.DEFAULT_ATOL if case.atol is None else case.atol
    return Fixed(atol, 2 * atol if case.decode_atol is None else case.decode_atol)


@dataclass(frozen=True)
class Limit:
    each: Floats  # [steps]
    rms: float


def probe_values(trace: Trace, rows: Ints, probes: Ints) -> tuple[Floats, Bools]:
    """A side's log-probabilities for these ids, paired by id, and which of them it reported."""
    if trace.probe_logprobs is not None:
        return trace.probe_logprobs[rows], np.ones(probes.shape, dtype=bool)
    values, seen = np.zeros(probes.shape), np.zeros(probes.shape, dtype=bool)
    for column in range(probes.shape[1]):
        values[:, column], seen[:, column] = look_up(trace, rows, probes[:, column])
    return values, seen


def look_up(trace: Trace, rows: Ints, tokens: Ints) -> tuple[Floats, Bools]:
    """Each token's value in a side's top K. An absent one gets its bound: the K-th value."""
    matches = trace.top_ids[rows] == tokens[:, None]
    present = np.asarray(matches.any(axis=1))
    return trace.top_logprobs[rows, np.where(present, matches.argmax(axis=1), -1)], present


def jump_allowance(anchor: Trace, rows: Ints) -> Floats:
    return np.zeros(len(rows)) if anchor.jump is None else JUMP_ALLOWANCE * anchor.jump[rows]


def probe_errors(
    anchor: Trace, anchor_rows: Ints, side: Trace, rows: Ints, probes: Ints
) -> tuple[Floats, Bools]:
    """A side's values less the anchor's, and which of them both reported."""
    truth, known = probe_values(anchor, anchor_rows, probes)
    values, seen = probe_values(side, rows, probes)
    # A probe missing from a side's top K is at most its K-th value, which may already be too low.
    errors = np.where(seen, gap(values, truth), np.minimum(gap(values, truth), 0.0))
    return np.where(known, errors, 0.0), seen & known


def step_rms(errors: Floats, seen: Bools) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(np.square(errors).sum(axis=1) / np.maximum(seen.sum(axis=1), 1)))


def distances(anchor: Trace, anchor_rows: Ints, side: Trace, rows: Ints, probes: Ints) -> dict[str, Floats]:
    """How far a side stands from the anchor at each step, by each statistic that both can give."""
    truth, _ = probe_values(anchor, anchor_rows, probes)
    differences, seen = probe_errors(anchor, anchor_rows, side, rows, probes)
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        weights = np.where(seen, np.exp(truth), 0.0)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        centred = differences - (weights * differences).sum(axis=1, keepdims=True)
        found = {
            "spread": np.sqrt((weights * centred**2).sum(axis=1)),
            "largest": np.abs(differences).max(axis=1),
        }
    if anchor.vocab_mean is not None and side.vocab_mean is not None:
        found["vocabulary"] = np.abs(gap(side.vocab_mean[rows], anchor.vocab_mean[anchor_rows]))
    slack = jump_allowance(anchor, anchor_rows)
    return {name: np.where(np.isnan(d), np.inf, np.maximum(d - slack, 0.0)) for name, d in found.items()}


def measure_noise(
    anchor: Trace, samples: Sequence[Trace], probes: Ints, precision: str, source: str
) -> Noise:
    """The largest distance of any sample from the anchor. All were fed the same tokens."""
    rows = np.arange(len(probes))
    each = [distances(anchor, rows, sample, rows, probes) for sample in samples]
    levels = {
        name: Level(rms=max(rms(d[name]) for d in each), worst=max(float(d[name].max()) for d in each))
        for name in STATISTICS
        if all(name in d for d in each)
    }
    return Noise(source, precision, len(rows), levels)


def flaw_of(stored: Noise) -> str | None:
    """Why noise that was read from a file cannot set limits."""
    if stored.precision not in PRECISIONS or not {"spread", "largest"} <= stored.levels.keys():
        return "its noise is incomplete"
    if stored.fits and not {TEMPERATURE} <= stored.fits.keys() <= LIKELY_ERRORS.keys():
        return "its fits are not along the likely errors"
    sizes = [size for level in stored.levels.values() for size in (level.rms, level.worst)]
    sizes += [size for fit in stored.fits.values() for size in (-fit.low, fit.high, fit.scatter)]
    return None if all(0 <= size < np.inf for size in sizes) else "its noise is negative or not finite"


def implausible(noise: Noise) -> str | None:
    """Why this noise is too large for rounding, or None. Such noise means a wrong reference."""
    ceiling = PRECISIONS[noise.precision].ceiling
    spread = noise.levels["spread"].rms or noise.levels["largest"].rms  # one probe has no spread
    if spread <= ceiling and all(np.isfinite(level.worst) for level in noise.levels.values()):
        return None
    return (
        f"the reference itself looks wrong: its noise is {spread:.2g} ({noise.source}), "
        f"and {noise.precision} explains at most {ceiling:g}"
    )


def last_place(anchor: Trace, precision: str) -> Floats:
    """One unit in the last place of each step's largest logit."""
    scale = np.ones(len(anchor.tokens)) if anchor.logit_scale is None else np.maximum(anchor.logit_scale, 1.0)
    return np.asarray(np.exp2(np.floor(np.log2(scale)) - PRECISIONS[precision].fraction_bits))


def widening(samples: int) -> float:
    """How much wider the limits are for noise that is known from so few samples."""
    return float(np.clip(FEW_STEPS.over(max(1, samples)), 1.0, MOST_FOR_FEW_STEPS))


def step_allowances(measured: Measured, rows: Ints, each: Floats) -> dict[str, int]:
    """How many of these steps, whose limits are `each`, were widened by each allowance."""
    own, level = measured.anchor.noise, measured.noise.levels["largest"]
    is_few = widening(min(measured.noise.steps, len(rows))) > 1 and level.worst > 0
    noisy = np.zeros(len(rows), dtype=bool) if own is None else own[rows] > np.median(own)
    return {
        "few steps": len(rows) * is_few,
        "noisy step": 0 if own is None else int((noisy & (each > STEP_MULTIPLE * own[rows])).sum()),
        "unread experts": int((jump_allowance(measured.anchor, rows) > 0).sum()),
    }


def step_limits(measured: Measured, rows: Ints) -> dict[str, Limit]:
    """Each statistic's limits, from the measured noise alone: the candidate has no effect on them."""
    noise, precision = measured.noise, PRECISIONS[measured.noise.precision]
    ulp, wider = last_place(measured.anchor, noise.precision)[rows], widening(min(noise.steps, len(rows)))
    rms_floor = rms(ulp) * max(RMS_FLOOR_ULPS, FLOOR_ULPS / np.sqrt(max(1, len(rows))))
    own = np.full(len(rows), np.inf)
    if (each := measured.anchor.noise) is not None:
        chaos = (each[rows] / np.median(each)) ** CHAOS_POWER
        own = widening(noise.steps * noise.runs) * STEP_MULTIPLE * each[rows] * chaos
    return {
        name: Limit(
            each=np.maximum(
                np.minimum(wider * precision.worst_multiple * level.worst, own), FLOOR_ULPS * ulp
            ),
            rms=max(wider * precision.rms_multiple * level.rms, float(rms_floor)),
        )
        for name, level in noise.levels.items()
    }
