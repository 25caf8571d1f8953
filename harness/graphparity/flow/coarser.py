"""Limits for a candidate that rightly rounds more coarsely than its reference.

The candidate chooses only the precision. The noise is that of plain code which rounds so.
"""

from dataclasses import replace

import numpy as np

from graphparity.base.dotted import Named
from graphparity.base.words import Progress
from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity.flow.baseline import Baseline, StoredBaseline
from graphparity.flow.measuring import by_samples
from graphparity.flow.side import following, run_side
from graphparity.judges.casts import half_casts
from graphparity.judges.run import Side
from graphparity.runner import RunSpec
from graphparity.stats.noise import Measured, RouteNoise


def held_to_its_rounding(baseline: Baseline, spec: RunSpec, candidate: Side, progress: Progress) -> Baseline:
    """A twin that casts to half precision is held to that, and a quantized cache to its number of bits."""
    case, reference, runner = spec.case, baseline.reference, candidate.facts.plain_rounding
    if not isinstance(baseline.tolerance, Measured):
        return baseline
    if runner and not reference.facts.plain_rounding:
        plain = RunSpec(case, spec.mode, "its cache rounded plainly", role="reference")
        precision = candidate.facts.precision or case.dtype
    elif spec.twin and (casts := half_casts(candidate.trace.counts)):
        precision, runner = min(casts.values()), None  # bfloat16 is the coarser
        plain = RunSpec(
            replace(case, dtype=precision), case.reference, f"{precision} rounding", role="reference"
        )
    else:
        return baseline
    sample = run_side(plain, following(reference), progress, Named(runner) if runner else None)
    return StoredBaseline(reference, _measured(case, reference, sample, plain.name, precision), case)


def _measured(case: Case, reference: Side, sample: Side, source: str, precision: str) -> Measured:
    reference = replace(reference, facts=replace(reference.facts, precision=precision))
    try:
        measured = by_samples(case, reference, [sample.trace], source)
    except CouldNotRun:
        raise CouldNotRun(
            f"{source} is so far from the reference that it would hide any fault; check with more bits"
        ) from None
    if (routes := reference.trace.routes) is None:
        return measured
    # No oracle has scored the routes at this precision, so any may be a near tie.
    return replace(measured, routing=RouteNoise(np.ones(routes.experts.shape[:2], dtype=bool)))
