"""The rule: from two traces and a tolerance to findings."""

from dataclasses import dataclass, field

import numpy as np

from graphparity.base.check import Finding, Tally
from graphparity.base.trace import Bools, Floats, Trace
from graphparity.base.workload import Workload
from graphparity.rule import clauses, noise
from graphparity.rule.align import Pairs, align, incomplete, malformed
from graphparity.rule.clauses import Clause, Compared
from graphparity.rule.place import with_place
from graphparity.rule.tolerance import MIN_FREE_RUN_SHARE, Fixed, Measured, Tolerance

MAX_FINDINGS = 200  # the tally still counts every step that differs


@dataclass(frozen=True, eq=False)
class Comparison:
    findings: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()  # why agreement would not be a pass
    tally: Tally = field(default_factory=Tally)
    pairs: Pairs | None = None
    ratios: Floats | None = None  # [compared steps] error over limit


@dataclass(frozen=True, eq=False)
class _Reading:
    """The clauses, limits and ties that one tolerance gives for the compared steps."""

    clauses: list[Clause]
    limit: Floats  # for one token's log-probability, between the two sides
    ties: Bools
    pooled: list[Finding] = field(default_factory=list)  # statistics judged by their rms, broken or not
    jumpy: int = 0


def compare(
    workload: Workload,
    reference: Trace,
    candidate: Trace,
    tolerance: Tolerance,
    names: tuple[str, str] = ("the reference", "the candidate"),
) -> Comparison:
    if doubt := _unusable(workload, reference, candidate, tolerance):
        return Comparison(doubts=(doubt,))
    pairs = align(reference, candidate, workload.scored)
    if not len(pairs):
        return Comparison(pairs.findings, ("no step could be compared",))
    ours = Compared(names[0], reference, pairs.reference_rows)
    theirs = Compared(names[1], candidate, pairs.candidate_rows, probed=True)
    if candidate.tokens_only:
        reading = _tokens_only(tolerance, ours, theirs, pairs)
    elif isinstance(tolerance, Fixed):
        reading = _fixed(tolerance, ours, theirs, pairs)
    else:
        reading = _measured(tolerance, ours, theirs, pairs)
    rule = reading.clauses if candidate.tokens_only else [*clauses.shape(ours, theirs), *reading.clauses]
    broken = np.array([clause.broken for clause in rule])  # [clauses, steps]
    differing = np.flatnonzero(broken.any(axis=0))
    findings = [_finding(rule[broken[:, at].argmax()], at, pairs) for at in differing[:MAX_FINDINGS]]
    findings = sorted([*findings, *pairs.findings], key=lambda f: (f.request or 0, f.step or 0))[
        :MAX_FINDINGS
    ]
    drifts = [] if candidate.stopped_early else reading.pooled  # an rms needs the whole run
    pooled = [_ratio(np.array(f.error), np.array(f.limit)).item() for f in drifts]
    drifted = {finding: ratio for finding, ratio in zip(drifts, pooled, strict=True) if ratio > 1}
    findings += drifted.keys()
    ratios = _step_ratios(rule, broken, pairs, drifted)
    paths = [candidate.paths[row] for row in pairs.candidate_rows[differing]]
    tally = Tally(
        requests=len(np.unique(pairs.requests)),
        steps=len(pairs),
        differing=len(differing),
        differing_padded=sum((path.padded_to or 0) > (path.rows or 0) for path in paths),
        ties=int(reading.ties.sum()),
        prefill_ties=int((reading.ties & pairs.prefill).sum()),
        jumpy=reading.jumpy,
        margin=max([float(ratios.max()), *pooled]),
        sensitivity=None if candidate.tokens_only else float(reading.limit.max()),
        top_k=_top_k(reference, candidate),
    )
    placed = tuple(with_place(finding, workload, candidate) for finding in findings)
    doubts = _too_little(reference, candidate, pairs) + (() if findings else _unknown_gaps(ours, theirs))
    return Comparison(placed, doubts, tally, pairs, ratios)


def has_finding(workload: Workload, reference: Trace, tolerance: Tolerance, candidate: Trace) -> bool:
    """Whether a trace, even a partial one, has a finding. More steps only narrow limits, so it stands."""
    return bool(compare(workload, reference, candidate, tolerance).findings)


def unfit_reference(workload: Workload, reference: Trace) -> str | None:
    if problem := malformed(reference) or incomplete(workload, reference):
        return f"the reference's trace is unusable: {problem}"
    if reference.tokens_only:
        return "the reference gives false log-probabilities under speculation; turn its speculation off"
    if (broken := clauses.not_numbers(reference)).any():
        return f"the reference itself gives NaN or infinity at {broken.sum()} steps; try a wider dtype"
    if clauses.not_greedy(reference).any():
        return "the reference does not emit its own best token, so it is not decoding greedily"
    return None


def _unusable(workload: Workload, reference: Trace, candidate: Trace, tolerance: Tolerance) -> str | None:
    if problem := unfit_reference(workload, reference):
        return problem
    if problem := malformed(candidate):
        return f"the candidate's trace is unusable: {problem}"
    anchor = tolerance.anchor if isinstance(tolerance, Measured) else reference
    if malformed(anchor) or not np.array_equal(anchor.offsets, reference.offsets):
        return "the oracle did not run the reference's steps"
    for side in (candidate, anchor):
        if side.probe_logprobs is not None and side.probe_logprobs.shape[1:] != reference.top_ids.shape[1:]:
            return "the probes that came back are not the reference's top tokens"
    return noise.implausible(tolerance.noise) if isinstance(tolerance, Measured) else None


def _fixed(fixed: Fixed, ours: Compared, theirs: Compared, pairs: Pairs) -> _Reading:
    limit = np.where(pairs.prefill, fixed.atol, fixed.decode_atol)
    flipped = ours.tokens != theirs.tokens
    rule = [
        clauses.same_token("prefill-token", flipped & pairs.prefill, ours, theirs),
        *clauses.cross_lookup(ours, theirs, pairs, limit),
        *clauses.cross_lookup(theirs, ours, pairs, limit),
    ]
    return _Reading(rule, limit, ties=np.zeros(len(pairs), dtype=bool))


def _measured(measured: Measured, ours: Compared, theirs: Compared, pairs: Pairs) -> _Reading:
    limits = noise.limits(measured, ours.rows)
    probes = ours.trace.top_ids[ours.rows]
    distances = noise.distances(measured.anchor, ours.rows, theirs.trace, theirs.rows, probes)
    slack = noise.allowance(measured.anchor, ours.rows)
    # Each side has its own distance from the anchor, and between the sides the two add up.
    between = limits["largest"].each + measured.noise.levels["largest"].worst
    prefill, flipped = pairs.prefill, ours.tokens != theirs.tokens
    apart, probed = clauses.oracle_gap(measured, ours, theirs)
    ties = flipped & probed & (apart <= limits["largest"].each) & ~(prefill & measured.strict_prefill)
    rule = [
        clauses.same_token("prefill-token", flipped & prefill & ~ties, ours, theirs),
        *clauses.cross_lookup(ours, theirs, pairs, between + 2 * slack),
        *clauses.cross_lookup(theirs, ours, pairs, between + 2 * slack),
        clauses.same_token("decode-token", flipped & probed & ~prefill & ~ties, ours, theirs),
    ]
    pooled = []
    for name in ("largest", "spread", "vocabulary"):
        if name in distances and name in limits:
            rule.append(clauses.distribution(name, distances[name], limits[name], theirs))
            pooled.append(_pooled(name, distances[name], limits[name], pairs))
    return _Reading(rule, between, ties, pooled, jumpy=int((slack > limits["largest"].each).sum()))


def _tokens_only(tolerance: Tolerance, ours: Compared, theirs: Compared, pairs: Pairs) -> _Reading:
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
    return _Reading(rule, limit, ties)


def _pooled(name: str, distance: Floats, limit: noise.Limit, pairs: Pairs) -> Finding:
    worst = int(distance.argmax())
    message = (
        f"over all {len(pairs)} steps, {noise.STATISTICS[name]} has too large an rms; this step is worst"
    )
    request, step = int(pairs.requests[worst]), int(pairs.steps[worst])
    return Finding("drift", message, request, step, error=noise.rms(distance), limit=limit.rms)


def _finding(clause: Clause, at: int, pairs: Pairs) -> Finding:
    error, limit = (None if column is None else float(column[at]) for column in (clause.error, clause.limit))
    request, step = int(pairs.requests[at]), int(pairs.steps[at])
    return Finding(clause.kind, clause.describe(at), request, step, error=error, limit=limit)


def _ratio(error: Floats, limit: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(error == 0, 0.0, error / limit)


def _step_ratios(rule: list[Clause], broken: Bools, pairs: Pairs, drifted: dict[Finding, float]) -> Floats:
    """Each step's error over its limit: its finding's, or with none, the largest of any clause."""
    each = np.array([_clause_ratios(clause) for clause in rule])
    ratios: Floats = np.where(
        broken.any(axis=0), each[broken.argmax(axis=0), np.arange(len(pairs))], each.max(axis=0)
    )
    for drift, ratio in drifted.items():
        ratios[(pairs.requests == drift.request) & (pairs.steps == drift.step) & (ratios <= 1)] = ratio
    return ratios


def _clause_ratios(clause: Clause) -> Floats:
    if clause.error is None or clause.limit is None:
        return np.where(clause.broken, np.inf, 0.0)
    return _ratio(clause.error, clause.limit)


def _too_little(reference: Trace, candidate: Trace, pairs: Pairs) -> tuple[str, ...]:
    if candidate.stopped_early:
        return (f"it stopped after {candidate.request_count} of {reference.request_count} requests",)
    compared, possible = int((pairs.steps > 0).sum()), len(reference.tokens) - reference.request_count
    if candidate.forced or compared >= MIN_FREE_RUN_SHARE * possible:
        return ()
    return (
        f"the free run left the reference so early that only {compared} of {possible} decode steps "
        "could be compared; use more prompts or fewer steps",
    )


def _unknown_gaps(ours: Compared, theirs: Compared) -> tuple[str, ...]:
    """A doubt for flips that only a bound lets through: the true gap may be of any size."""
    if theirs.trace.tokens_only:
        return ()
    known = clauses.value_given(ours, theirs)[1] & clauses.value_given(theirs, ours)[1]
    if known.all():
        return ()
    return (
        f"at {(~known).sum()} of {len(known)} steps the sides chose different tokens, and one is outside the "
        "other side's top K, so the size of the error is unknown; use a larger --top-k",
    )


def _top_k(reference: Trace, candidate: Trace) -> int:
    """How many of the reference's top tokens the candidate can be held to."""
    listed = candidate.top_ids if candidate.probe_logprobs is None else candidate.probe_logprobs
    return int(min(reference.top_ids.shape[1], listed.shape[1]))
