"""What each kind of tolerance demands of the compared steps: its clauses, limits and ties."""

from dataclasses import dataclass, field, replace

import numpy as np

from graphparity.base.check import Finding
from graphparity.base.trace import Bools, Floats
from graphparity.rule import clauses, noise
from graphparity.rule.align import Pairs
from graphparity.rule.clauses import Clause, Compared
from graphparity.rule.fit import Fitted, fit
from graphparity.rule.step_noise import lasting_errors
from graphparity.rule.tolerance import Fixed, Measured, Tolerance


@dataclass(frozen=True, eq=False)
class Reading:
    clauses: list[Clause]
    limit: Floats  # for one token's log-probability, between the two sides
    ties: Bools
    pooled: list[Finding] = field(default_factory=list)  # statistics over many steps, broken or not
    jumpy: int = 0
    fits: list[Fitted] = field(default_factory=list)
    median_limit: float | None = None


def read(tolerance: Tolerance, ours: Compared, theirs: Compared, pairs: Pairs) -> Reading:
    if theirs.trace.tokens_only:
        return _tokens_only(tolerance, ours, theirs, pairs)
    if isinstance(tolerance, Fixed):
        reading = _fixed(tolerance, ours, theirs, pairs)
    else:
        reading = _measured(tolerance, ours, theirs, pairs)
    return replace(reading, clauses=[*clauses.shape(ours, theirs), *reading.clauses])


def _fixed(fixed: Fixed, ours: Compared, theirs: Compared, pairs: Pairs) -> Reading:
    limit = np.where(pairs.prefill, fixed.atol, fixed.decode_atol)
    flipped = ours.tokens != theirs.tokens
    rule = [
        clauses.same_token("prefill-token", flipped & pairs.prefill, ours, theirs),
        *([clauses.same_bits(ours, theirs)] if fixed.exact else []),
        *_both_ways(ours, theirs, pairs, limit),
    ]
    return Reading(rule, limit, ties=np.zeros(len(pairs), dtype=bool))


def _measured(measured: Measured, ours: Compared, theirs: Compared, pairs: Pairs) -> Reading:
    anchor, limits, probes = measured.anchor, noise.limits(measured, ours.rows), ours.trace.top_ids[ours.rows]
    each, slack = limits["largest"].each, noise.allowance(anchor, ours.rows)
    # Each side has its own distance from the anchor, and between the sides the two add up.
    between = each + measured.noise.levels["largest"].worst
    if anchor.noise is not None:
        between = each + noise.distances(anchor, ours.rows, ours.trace, ours.rows, probes)["largest"]
    prefill, flipped = pairs.prefill, ours.tokens != theirs.tokens
    apart, probed = clauses.oracle_gap(measured, ours, theirs)
    rerouted, lookups = np.zeros(len(pairs), dtype=bool), []
    if measured.routing and measured.routing.rerouted is not None:
        rerouted, oracle = measured.routing.rerouted[ours.rows], Compared("the oracle", anchor, ours.rows)
        between = np.where(rerouted, each, between)
        lookups = _both_ways(oracle, replace(theirs, probed=False), pairs, np.where(rerouted, each, np.inf))
    lookups += _both_ways(ours, theirs, pairs, np.where(rerouted, np.inf, between + 2 * slack))
    ties = flipped & (rerouted | (probed & (apart <= each))) & ~(prefill & measured.strict_prefill)
    rule = [
        clauses.same_token("prefill-token", flipped & prefill & ~ties, ours, theirs),
        *lookups,
        clauses.same_token("decode-token", flipped & probed & ~prefill & ~ties, ours, theirs),
    ]
    distances, pooled = noise.distances(anchor, ours.rows, theirs.trace, theirs.rows, probes), []
    for name in ("largest", "spread", "vocabulary"):
        if name in distances and name in limits:
            rule.append(clauses.distribution(name, distances[name], limits[name], theirs))
            pooled.append(_pooled(name, distances[name], limits[name], pairs))
    if anchor.noise is None:
        return Reading(rule, between, ties, pooled, jumpy=int((slack > each).sum()))
    errors, seen = noise.probe_errors(anchor, ours.rows, theirs.trace, theirs.rows, probes)
    pooled += lasting_errors(measured, noise.step_rms(errors, seen), pairs)
    fits = fit(measured, ours.rows, errors, seen)
    return Reading(rule, between, ties, pooled, fits=fits, median_limit=float(np.median(each)))


def _tokens_only(tolerance: Tolerance, ours: Compared, theirs: Compared, pairs: Pairs) -> Reading:
    """Compare tokens alone. A flip is a tie if the reference's side puts the two within the limit."""
    prefill, flipped = pairs.prefill, ours.tokens != theirs.tokens
    if isinstance(tolerance, Fixed):
        found, known = noise.look_up(ours.trace, ours.rows, theirs.tokens)
        apart, limit, strict = ours.values - found, np.full(len(pairs), tolerance.decode_atol), True
    else:
        apart, known = clauses.oracle_gap(tolerance, ours, theirs)
        limit, strict = noise.limits(tolerance, ours.rows)["largest"].each, tolerance.strict_prefill
    ties = flipped & known & (apart <= limit) & ~(prefill & strict)
    rule = [
        clauses.same_token("prefill-token", flipped & prefill & ~ties, ours, theirs),
        clauses.same_token("decode-token", flipped & ~prefill & ~ties, ours, theirs),
    ]
    return Reading(rule, limit, ties)


def _both_ways(one: Compared, other: Compared, pairs: Pairs, limit: Floats) -> list[Clause]:
    return [*clauses.cross_lookup(one, other, pairs, limit), *clauses.cross_lookup(other, one, pairs, limit)]


def _pooled(name: str, distance: Floats, limit: noise.Limit, pairs: Pairs) -> Finding:
    worst = int(distance.argmax())
    message = (
        f"over all {len(pairs)} steps, {noise.STATISTICS[name]} has too large an rms; this step is worst"
    )
    request, step = int(pairs.requests[worst]), int(pairs.steps[worst])
    return Finding("drift", message, request, step, error=noise.rms(distance), limit=limit.rms)
