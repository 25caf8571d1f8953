"""From the reference's trace and the oracle's to a measured tolerance."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from graphparity.base.judgement import Level
from graphparity.base.precisions import QUANTIZED
from graphparity.base.workload import Workload
from graphparity.stats import noise
from graphparity.stats.constants import PRECISIONS, ROUNDING_ULPS, ROUTE_MULTIPLE
from graphparity.stats.fit import with_fits
from graphparity.stats.limit import gap, rms
from graphparity.stats.noise import Measured, RouteNoise, implausible, measure_noise
from graphparity.trace import Ints, OracleTrace, Routes, Trace


def measure_rounding(
    workload: Workload, reference: Trace, oracle: Trace, precision: str, source: str, declared: bool = False
) -> Measured:
    """For a `declared` precision, the oracle's first rerun takes the place of the reference's own run."""
    reruns, altered = (oracle.reruns, oracle.altered) if isinstance(oracle, OracleTrace) else ((), {})
    if declared:
        reference, reruns = replace(reruns[0], top_ids=reference.top_ids), reruns[1:]
    plain = Trace(**{field.name: getattr(oracle, field.name) for field in fields(Trace)})
    anchor = replace(plain, jump=None) if plain.routes else plain
    measured = Measured(anchor, measure_noise(anchor, [reference], reference.top_ids, precision, source))
    if precision in QUANTIZED:
        rows = np.arange(len(anchor.tokens))
        cost = cost_of(anchor, rows, reference, rows, reference.top_ids)
        measured = replace(measured, noise=replace(measured.noise, cost=cost))
    if anchor.routes:
        followed = [rerun.routes for rerun in reruns if rerun.routes]
        measured = replace(measured, routing=measure_routing(anchor.routes, followed))
    if reruns and anchor.jump is not None and anchor.jump.any():  # the reruns jumped, each in its own way
        return replace(measured, noise=replace(measured.noise, runs=1 + len(reruns)))
    if reruns and not implausible(measured.noise):
        # The positions of a scored prompt share their rounding, as a request's steps do.
        firsts = [
            n for numbers, batch in workload.numbered() for n in (numbers[:1] if batch.scored else numbers)
        ]
        measured = with_step_noise(measured, reference, reruns)
        measured = with_fits(measured, (reference, *reruns), altered, anchor.offsets[np.array(firsts)])
    return replace(measured, anchor=replace(measured.anchor, jump=plain.jump))


def cost_of(anchor: Trace, anchor_rows: Ints, side: Trace, rows: Ints, probes: Ints) -> dict[str, float]:
    """A side's top-1 agreement with the oracle, and KL divergence with all but the probes as one token."""
    truth = noise.probe_values(anchor, anchor_rows, probes)[0]
    values, seen = noise.probe_values(side, rows, probes)
    ours, theirs = (np.where(seen, np.exp(each), 0.0) for each in (truth, values))
    ours, theirs = (
        np.c_[each, 1 - each.sum(axis=1)].clip(np.finfo(np.float32).eps) for each in (ours, theirs)
    )
    best = probes[np.arange(len(probes)), truth.argmax(axis=1)]
    divergence = (ours * np.log(ours / theirs)).sum(axis=1).mean()
    return {"kl": float(max(divergence, 0)), "top_1": float((side.tokens[rows] == best).mean())}


def with_step_noise(measured: Measured, reference: Trace, reruns: Sequence[Trace]) -> Measured:
    """Add each step's noise: the rms of its probes' distances from the oracle, in all these runs."""
    anchor, pooled, probes = measured.anchor, measured.noise, reference.top_ids
    rows, runs = np.arange(len(probes)), (reference, *reruns)
    errors = np.array([noise.step_rms(*noise.probe_errors(anchor, rows, run, rows, probes)) for run in runs])
    each = np.sqrt(np.square(errors).mean(axis=0))
    floors = ROUNDING_ULPS * noise.last_place(anchor, pooled.precision)
    each = np.maximum(each, np.maximum(np.median(each), floors))
    each *= max(1.0, rms(errors[0] / each))  # an engine may round more coarsely than the reruns do
    # A step that is chaotic may happen to be quiet in the reference itself.
    anywhere = noise.measure_noise(anchor, runs, probes, pooled.precision, pooled.source).levels
    levels = {
        name: Level(level.rms, anywhere.get(name, level).worst) for name, level in pooled.levels.items()
    }
    return replace(
        measured, anchor=replace(anchor, noise=each), noise=replace(pooled, levels=levels, runs=len(runs))
    )


def measure_routing(routes: Routes, reruns: Sequence[Routes]) -> RouteNoise:
    """The noise of each choice's lead, from the oracle's routes and from runs that followed the same."""
    assert routes.lead is not None and routes.scale is not None
    moves = np.array([gap(rerun.lead, routes.lead) for rerun in reruns if rerun.lead is not None])
    squares = np.square(np.nan_to_num(moves, posinf=0)).mean(axis=0) if len(moves) else routes.scale * 0
    each = np.sqrt(np.maximum(squares, squares.mean(axis=0))) * noise.widening(len(moves) * len(squares))
    # The reference's own choices are near ties by definition.
    least = np.maximum(PRECISIONS["float32"].near_tie * routes.scale, -2 * routes.lead)
    each = np.maximum(each, np.maximum(least, np.finfo(np.float32).tiny) / ROUTE_MULTIPLE)
    return RouteNoise((routes.lead <= ROUTE_MULTIPLE * each).any(axis=2), each)
