"""The clauses of the rule. Each measures every compared step at once, and can put any one in words."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from graphparity.base.judgement import Finding
from graphparity.base.precisions import QUANTIZED
from graphparity.judges.pairs import Pairs
from graphparity.stats import noise
from graphparity.stats.constants import MASS_ROUNDING, PRECISIONS, REQUEST_SCATTER
from graphparity.stats.fit import Fitted, fit_steps
from graphparity.stats.limit import Multiple, gap, rms
from graphparity.stats.noise import (
    STATISTICS,
    Fixed,
    Limit,
    Measured,
    Tolerance,
    jump_allowance,
    look_up,
    probe_errors,
    probe_values,
)
from graphparity.trace import Bools, Floats, Ints, Trace


@dataclass(frozen=True, eq=False)
class Clause:
    kind: str
    broken: Bools  # [compared steps]
    describe: Callable[[int], str]
    error: Floats | None = None
    limit: Floats | None = None


@dataclass(frozen=True, eq=False)
class Compared:
    """One trace, seen at the compared steps."""

    name: str
    trace: Trace
    rows: Ints
    probed: bool = False  # its probes, if it has any, are the other side's top tokens

    @property
    def tokens(self) -> Ints:
        return self.trace.tokens[self.rows]

    @property
    def values(self) -> Floats:
        return self.trace.token_logprobs[self.rows]

    def quote(self, token: int) -> str:
        text = self.trace.texts.get(int(token))
        return f"token {token}" if text is None else json.dumps(text, ensure_ascii=False)

    def choice(self, at: int) -> str:
        row = self.rows[at]
        value = "" if self.trace.tokens_only else f" at {self.trace.token_logprobs[row]:.6g}"
        return self.quote(self.trace.tokens[row]) + value


def not_numbers(trace: Trace) -> Bools:
    """Steps with a NaN, an impossible value, or an emitted token that has no probability."""
    broken = ~np.isfinite(trace.token_logprobs)
    for column in (trace.top_logprobs, trace.probe_logprobs):
        if column is not None:
            broken |= (np.isnan(column) | np.isposinf(column)).any(axis=1)
    if trace.vocab_mean is not None:
        broken |= ~np.isfinite(trace.vocab_mean)
    return np.asarray(broken)


def not_greedy(trace: Trace) -> Bools:
    """Steps whose emitted token does not hold its own side's highest log-probability."""
    best = trace.top_logprobs.max(axis=1)
    listed, _ = look_up(trace, np.arange(len(best)), trace.tokens)
    return np.asarray((trace.token_logprobs < best) | (listed < best))


def shape_clauses(reference: Compared, candidate: Compared) -> Iterator[Clause]:
    yield Clause(
        "non-finite",
        not_numbers(candidate.trace)[candidate.rows],
        lambda at: f"{reference.name} chose {reference.choice(at)}; {candidate.name} gives NaN or infinity",
    )
    if reference.trace.vocab_nonfinite is not None and candidate.trace.vocab_nonfinite is not None:
        expected = reference.trace.vocab_nonfinite[reference.rows]
        actual = candidate.trace.vocab_nonfinite[candidate.rows]
        yield Clause(
            "non-finite",
            expected != actual,
            lambda at: f"{reference.name} rules out {expected[at]} tokens; {candidate.name}, {actual[at]}",
        )
    top = candidate.trace.top_ids[candidate.rows, 0]
    yield Clause(
        "emitted-token",
        not_greedy(candidate.trace)[candidate.rows],
        lambda at: (
            f"{candidate.name} emitted {candidate.choice(at)}, though its own best is "
            f"{candidate.quote(top[at])} at {candidate.trace.top_logprobs[candidate.rows[at], 0]:.6g}"
        ),
    )


def same_bits(reference: Compared, candidate: Compared) -> Clause:
    """The top tokens' values depend on every logit, through the softmax's sum."""
    probes, ours = reference.trace.top_ids[reference.rows], reference.trace.top_logprobs[reference.rows]
    theirs, _ = probe_values(candidate.trace, candidate.rows, probes)
    apart = np.abs(probe_errors(reference.trace, reference.rows, candidate.trace, candidate.rows, probes)[0])

    def describe(at: int) -> str:
        worst = apart[at].argmax()
        return (
            f"{reference.name} gives {reference.quote(probes[at, worst])} a log-probability of "
            f"{ours[at, worst]:.10g}; {candidate.name} gives it {theirs[at, worst]:.10g}"
        )

    return Clause("bits", apart.max(axis=1) > 0, describe, apart.max(axis=1), np.zeros(len(apart)))


def oracle_gap(measured: Measured, reference: Compared, candidate: Compared) -> tuple[Floats, Bools]:
    """How far apart the oracle puts the two sides' tokens, and whether it was asked about both."""
    probes = reference.trace.top_ids[reference.rows]
    truth, _ = probe_values(measured.anchor, reference.rows, probes)
    ours, theirs = (probes == side.tokens[:, None] for side in (reference, candidate))
    every = np.arange(len(probes))
    apart = np.abs(gap(truth[every, ours.argmax(axis=1)], truth[every, theirs.argmax(axis=1)]))
    apart = np.maximum(apart - 2 * jump_allowance(measured.anchor, reference.rows), 0.0)
    return apart, np.asarray(ours.any(axis=1) & theirs.any(axis=1))


def same_token(kind: str, broken: Bools, reference: Compared, candidate: Compared) -> Clause:
    return Clause(
        kind,
        broken,
        lambda at: (
            f"{reference.name} chose {reference.choice(at)}; {candidate.name} chose {candidate.choice(at)}"
        ),
    )


def value_given(chooser: Compared, other: Compared) -> tuple[Floats, Bools]:
    """The other side's log-probability for the chooser's token, or else its bound; and which it is."""
    found, present = look_up(other.trace, other.rows, chooser.tokens)
    # A token that is not listed has at most the probability that the listed ones leave.
    listed = np.exp(np.minimum(other.trace.top_logprobs[other.rows], 0.0)).sum(axis=1)
    found = np.where(present, found, np.minimum(found, np.log(np.maximum(1 - listed, 0.0) + MASS_ROUNDING)))
    if other.probed and other.trace.probe_logprobs is not None:
        asked = chooser.trace.top_ids[chooser.rows] == chooser.tokens[:, None]
        answers = other.trace.probe_logprobs[other.rows, asked.argmax(axis=1)]
        found, present = np.where(asked.any(axis=1) & ~present, answers, found), present | asked.any(axis=1)
    same = chooser.tokens == other.tokens
    return np.where(same, other.values, found), present | same


def cross_lookup(chooser: Compared, other: Compared, pairs: Pairs, limit: Floats) -> Iterator[Clause]:
    """Clauses that bound the gap between one side's log-probability for its token and the other's."""
    same = chooser.tokens == other.tokens
    found, present = value_given(chooser, other)
    difference = gap(chooser.values, found)
    error = np.where(present, np.abs(difference), np.maximum(difference, 0.0))

    def describe(at: int) -> str:
        given = f"{found[at]:.6g}" if present[at] else f"at most {found[at]:.6g} (outside its top K)"
        instead = "" if same[at] else f" and chose {other.quote(other.tokens[at])}"
        return f"{chooser.name} chose {chooser.choice(at)}; {other.name} gives it {given}{instead}"

    yield Clause("prefill-logprob", pairs.prefill & (error > limit), describe, error, limit)
    yield Clause("decode-logprob", ~pairs.prefill & (error > limit), describe, error, limit)


def distribution_clause(name: str, distance: Floats, limit: Limit, describe: Callable[[int], str]) -> Clause:
    kind = "vocabulary" if name == "vocabulary" else "distribution"
    return Clause(kind, distance > limit.each, describe, distance, limit.each)


def _departure(name: str, anchor: Trace, ours: Compared, theirs: Compared, at: int) -> str:
    """Names the token that is furthest off, which is seldom the one that was chosen."""
    if name == "vocabulary":
        return f"{theirs.name} agrees on the top tokens, but {STATISTICS[name]} is off"
    own, other = ours.rows[at : at + 1], theirs.rows[at : at + 1]
    probes = ours.trace.top_ids[own]
    worst = np.abs(probe_errors(anchor, own, theirs.trace, other, probes)[0][0]).argmax()
    (values, seen), truth = probe_values(theirs.trace, other, probes), probe_values(anchor, own, probes)[0]
    given = f"{'' if seen[0, worst] else 'at most '}{values[0, worst]:.6g}"
    token = ours.quote(probes[0, worst])
    said = f"{theirs.name} gives {token} a log-probability of {given}, where {truth[0, worst]:.6g} is right"
    return (
        said
        if name == "largest"
        else f"the top tokens' log-probabilities are off as a group; at worst, {said}"
    )


@dataclass(frozen=True, eq=False)
class Demands:
    clauses: list[Clause]
    limit: Floats  # for one token's log-probability, between the two sides
    ties: Bools
    pooled: list[Finding] = field(default_factory=list)  # statistics over many steps, broken or not
    jumpy: int = 0
    fits: list[Fitted] = field(default_factory=list)
    median_limit: float | None = None
    allowances: dict[str, int] = field(default_factory=dict)


def demands_of(tolerance: Tolerance, ours: Compared, theirs: Compared, pairs: Pairs) -> Demands:
    if theirs.trace.tokens_only:
        return _tokens_only(tolerance, ours, theirs, pairs)
    if isinstance(tolerance, Fixed):
        demands = _fixed(tolerance, ours, theirs, pairs)
    else:
        demands = _measured(tolerance, ours, theirs, pairs)
    return replace(demands, clauses=[*shape_clauses(ours, theirs), *demands.clauses])


def _fixed(fixed: Fixed, ours: Compared, theirs: Compared, pairs: Pairs) -> Demands:
    limit = np.where(pairs.prefill, fixed.atol, fixed.decode_atol)
    flipped = ours.tokens != theirs.tokens
    rule = [
        same_token("prefill-token", flipped & pairs.prefill, ours, theirs),
        *([same_bits(ours, theirs)] if fixed.exact else []),
        *_both_ways(ours, theirs, pairs, limit),
    ]
    return Demands(rule, limit, ties=np.zeros(len(pairs), dtype=bool))


def _measured(measured: Measured, ours: Compared, theirs: Compared, pairs: Pairs) -> Demands:
    anchor = measured.anchor
    limits = noise.step_limits(measured, ours.rows)
    probes = ours.trace.top_ids[ours.rows]
    each, slack = limits["largest"].each, noise.jump_allowance(anchor, ours.rows)
    # Each side has its own distance from the anchor, and between the sides the two add up.
    between = each + measured.noise.levels["largest"].worst
    if anchor.noise is not None:
        between = each + noise.distances(anchor, ours.rows, ours.trace, ours.rows, probes)["largest"]
    prefill, flipped = pairs.prefill, ours.tokens != theirs.tokens
    apart, probed = oracle_gap(measured, ours, theirs)
    rerouted, lookups = np.zeros(len(pairs), dtype=bool), []
    if measured.routing and measured.routing.rerouted is not None:
        rerouted, oracle = measured.routing.rerouted[ours.rows], Compared("the oracle", anchor, ours.rows)
        between = np.where(rerouted, each, between)
        lookups = _both_ways(oracle, replace(theirs, probed=False), pairs, np.where(rerouted, each, np.inf))
    lookups += _both_ways(ours, theirs, pairs, np.where(rerouted, np.inf, between + 2 * slack))
    drowned = ~probed & _is_drowned(measured, ours.rows, probes, each)
    ties = flipped & (rerouted | drowned | (probed & (apart <= each))) & ~(prefill & measured.strict_prefill)
    rule = [
        same_token("prefill-token", flipped & prefill & ~ties, ours, theirs),
        *lookups,
        same_token("decode-token", flipped & probed & ~prefill & ~ties, ours, theirs),
    ]
    distances, pooled = noise.distances(anchor, ours.rows, theirs.trace, theirs.rows, probes), []
    for name in ("largest", "spread", "vocabulary"):
        if name in distances and name in limits:
            rule.append(
                distribution_clause(
                    name, distances[name], limits[name], partial(_departure, name, anchor, ours, theirs)
                )
            )
            pooled.append(_pooled(name, distances[name], limits[name], pairs))
    allowed = noise.step_allowances(measured, ours.rows, each) | {"drowned step": int((ties & drowned).sum())}
    if anchor.noise is None:
        return Demands(rule, between, ties, pooled, jumpy=int((slack > each).sum()), allowances=allowed)
    errors, seen = noise.probe_errors(anchor, ours.rows, theirs.trace, theirs.rows, probes)
    pooled += lasting_errors(measured, noise.step_rms(errors, seen), pairs)
    fits = list(fit_steps(measured, ours.rows, errors, seen))
    allowed["rounded constant"] = sum(fit.is_excused for fit in fits)
    return Demands(
        rule, between, ties, pooled, fits=fits, median_limit=float(np.median(each)), allowances=allowed
    )


def _is_drowned(measured: Measured, rows: Ints, probes: Ints, limits: Floats) -> Bools:
    """Allowance: where quantization may move a step by more than its whole top K spans, any token ties.

    Plain int8 does so to a trained model's first position, whose one huge activation sets each row's scale.
    """
    truth = probe_values(measured.anchor, rows, probes)[0]
    return np.asarray((np.ptp(truth, axis=1) <= limits) & (measured.noise.precision in QUANTIZED))


def _tokens_only(tolerance: Tolerance, ours: Compared, theirs: Compared, pairs: Pairs) -> Demands:
    """Compare tokens alone. A flip is a tie if the reference's side puts the two within the limit."""
    prefill, flipped = pairs.prefill, ours.tokens != theirs.tokens
    if isinstance(tolerance, Fixed):
        found, known = noise.look_up(ours.trace, ours.rows, theirs.tokens)
        apart, limit, strict = ours.values - found, np.full(len(pairs), tolerance.decode_atol), True
    else:
        apart, known = oracle_gap(tolerance, ours, theirs)
        limit, strict = noise.step_limits(tolerance, ours.rows)["largest"].each, tolerance.strict_prefill
    ties = flipped & known & (apart <= limit) & ~(prefill & strict)
    rule = [
        same_token("prefill-token", flipped & prefill & ~ties, ours, theirs),
        same_token("decode-token", flipped & ~prefill & ~ties, ours, theirs),
    ]
    return Demands(rule, limit, ties)


def _both_ways(one: Compared, other: Compared, pairs: Pairs, limit: Floats) -> list[Clause]:
    return [*cross_lookup(one, other, pairs, limit), *cross_lookup(other, one, pairs, limit)]


def _pooled(name: str, distance: Floats, limit: noise.Limit, pairs: Pairs) -> Finding:
    worst = int(distance.argmax())
    message = (
        f"over all {len(pairs)} steps, {noise.STATISTICS[name]} has too large an rms; this step is worst"
    )
    request, step = int(pairs.requests[worst]), int(pairs.steps[worst])
    return Finding("drift", message, request, step, error=rms(distance), limit=limit.rms)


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
    multiple = Multiple(PRECISIONS[pooled.precision].rms_multiple, REQUEST_SCATTER).over(steps)
    return np.asarray(noise.widening(pooled.steps * pooled.runs) * multiple)
