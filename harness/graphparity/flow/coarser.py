"""Limits for a candidate that rightly rounds more coarsely than its reference.

The candidate chooses only the precision. The noise is that of the plain model when it is rounded so.
"""

from dataclasses import replace

from graphparity.base.dotted import Named
from graphparity.base.words import Progress
from graphparity.errors import CouldNotRun
from graphparity.flow.baseline import Baseline, StoredBaseline
from graphparity.flow.measuring import by_samples, is_coarser
from graphparity.flow.preflight import precision_of
from graphparity.flow.side import following, run_side
from graphparity.judges.casts import half_casts
from graphparity.judges.run import Side
from graphparity.runner import RunSpec
from graphparity.stats.noise import Measured, fixed_tolerance


def held_to_its_rounding(baseline: Baseline, spec: RunSpec, candidate: Side, progress: Progress) -> Baseline:
    """That is the precision that it declares or shows, a twin's casts, or a quantized cache's bits."""
    case, reference, facts = spec.case, baseline.reference, candidate.facts
    if fixed_tolerance(case) or spec.role != "candidate":
        return baseline
    if facts.plain_rounding and not reference.facts.plain_rounding:
        return StoredBaseline(reference, _by_plain_rounding(spec, reference, candidate, progress), case)
    casts = half_casts(candidate.trace.counts) if spec.twin else {}
    # By name, bfloat16 comes before float16, and it is the coarser.
    precision = precision_of(spec, reference.facts, facts) or min(casts.values(), default=None)
    if precision and is_coarser(
        precision, reference.facts.precision or reference.dtype_under(case) or case.dtype
    ):
        return baseline.at(precision, progress)
    return baseline


def _by_plain_rounding(spec: RunSpec, reference: Side, candidate: Side, progress: Progress) -> Measured:
    plain = RunSpec(spec.case, spec.mode, "its cache rounded plainly", role="reference")
    sample = run_side(plain, following(reference), progress, Named(candidate.facts.plain_rounding or ""))
    reference = replace(reference, facts=replace(reference.facts, precision=candidate.facts.precision))
    try:
        return by_samples(spec.case, reference, [sample.trace], plain.name)
    except CouldNotRun:
        raise CouldNotRun(
            "its cache has so few bits that their rounding would hide any fault; use more"
        ) from None
