"""The rule: from two traces and a tolerance to findings."""

from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.judgement import Code, Doubt, Finding, Judgement, Tally, doubting
from graphparity.base.workload import Workload
from graphparity.judges import clauses
from graphparity.judges.clauses import Clause, Compared, Demands, demands_of
from graphparity.judges.pairs import Pairs, align, incomplete, malformed, with_place
from graphparity.judges.routes import Routed, can_follow, judge_routes
from graphparity.stats import noise
from graphparity.stats.constants import MIN_FREE_RUN_SHARE, MIN_ROUTED_SHARE
from graphparity.stats.fit import diagnosis
from graphparity.stats.noise import Fixed, Measured, Tolerance
from graphparity.trace import Bools, Floats, Trace

MAX_FINDINGS = 200  # the tally still counts every step that differs


@dataclass(frozen=True, eq=False)
class Comparison(Judgement):
    pairs: Pairs | None = None  # the steps that were compared, if any were
    ratios: Floats | None = None  # [compared steps] error over limit


def compare(
    workload: Workload,
    reference: Trace,
    candidate: Trace,
    tolerance: Tolerance,
    names: tuple[str, str] = ("the reference", "the candidate"),
) -> Comparison:
    if doubt := _unusable(workload, reference, candidate, tolerance):
        return Comparison(doubts=doubting(Code.UNUSABLE, doubt))
    aligned = align(reference, candidate, workload.scored)
    routed = Routed(aligned)
    if isinstance(tolerance, Measured) and len(aligned):
        if follows := can_follow(tolerance, candidate):
            routed = judge_routes(workload, tolerance, candidate, aligned)
        tolerance = _for_experts(tolerance, follows)
    pairs = routed.pairs
    unpaired = tuple(with_place(each, workload, candidate) for each in (*pairs.findings, *routed.findings))
    if not len(pairs):
        why = _too_few_routed(aligned, pairs) or ("no step could be compared",)
        return Comparison(unpaired, doubting(Code.TOO_LITTLE, *why))
    ours = Compared(names[0], reference, pairs.reference_rows)
    theirs = Compared(names[1], candidate, pairs.candidate_rows, probed=True)
    demands = demands_of(tolerance, ours, theirs, pairs)
    broken = np.array([clause.broken for clause in demands.clauses])  # [clauses, steps]
    differing = np.flatnonzero(broken.any(axis=0))
    sizes = np.nan_to_num(_step_ratios(demands.clauses, broken, pairs, {})[differing], posinf=-1.0)
    kept = dict.fromkeys([*differing[sizes.argsort()[-1:]], *differing[:MAX_FINDINGS]])  # with the worst
    stepwise = [_finding(demands.clauses[broken[:, at].argmax()], at, pairs) for at in kept]
    stepwise = [with_place(each, workload, candidate) for each in stepwise]
    rest = sorted([*stepwise[1:], *unpaired], key=_order)[: MAX_FINDINGS - len(stepwise[:1])]
    stepwise = sorted([*stepwise[:1], *rest], key=_order)
    # These need the whole run.
    pooled = {} if candidate.stopped_early else {f: _share(f) for f in (*routed.pooled, *demands.pooled)}
    drifted = {finding: ratio for finding, ratio in pooled.items() if ratio > 1}
    drifts = [with_place(finding, workload, candidate) for finding in drifted]
    fits = [] if candidate.stopped_early else demands.fits
    findings = (*diagnosis(fits, alone=not (stepwise or drifts)), *stepwise, *drifts)
    ratios = _step_ratios(demands.clauses, broken, pairs, drifted)
    paths = [candidate.paths[row] for row in pairs.candidate_rows[differing]]
    ties = demands.ties & ~broken.any(axis=0)
    tally = Tally(
        requests=len(np.unique(pairs.requests)),
        steps=len(pairs),
        differing=len(differing),
        differing_padded=sum((path.padded_to or 0) > (path.rows or 0) for path in paths),
        ties=int(ties.sum()),
        prefill_ties=int((ties & pairs.prefill).sum()),
        jumpy=demands.jumpy,
        margin=max([float(ratios.max()), *pooled.values(), *(each.excess / each.limit for each in fits)]),
        sensitivity=None if candidate.tokens_only else float(demands.limit.max()),
        top_k=compared_top_k(reference, candidate),
        median_limit=demands.median_limit,
        smallest_fits={each.name: each.smallest for each in sorted(fits, key=lambda each: each.name)},
        rerouted=routed.rerouted,
        uncompared=len(aligned) - len(pairs),
        allowances={name: count for name, count in demands.allowances.items() if count},
    )
    few = _too_little(reference, candidate, aligned) + _too_few_routed(aligned, pairs)
    if not findings:
        few += _unknown_gaps(ours, theirs, demands) + _bits_unknown(tolerance, candidate)
    doubts = doubting(Code.TOO_LITTLE, *few) + (() if findings else _mostly_widened(tolerance, tally))
    return Comparison(findings, doubts, tally=tally, pairs=pairs, ratios=ratios)


def has_finding(workload: Workload, reference: Trace, tolerance: Tolerance, candidate: Trace) -> bool:
    """Whether a trace, even a partial one, has a finding. More steps only narrow limits, so it stands."""
    return bool(compare(workload, reference, candidate, tolerance).findings)


def unfit_reference(workload: Workload, reference: Trace) -> str | None:
    if problem := malformed(reference) or incomplete(workload, reference):
        return f"the reference's trace is unusable: {problem}"
    if reference.left_out is not None and reference.left_out.any():
        return (
            "some of the reference's tokens could not be read; make it the candidate, with --reference eager"
        )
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


def _for_experts(measured: Measured, follows: bool) -> Measured:
    """Where routes are followed, no step jumps. Elsewhere the jumps outweigh a step's own noise."""
    anchor = measured.anchor
    if follows or anchor.jump is None or not anchor.jump.any():
        return replace(measured, anchor=replace(anchor, jump=None))
    return replace(measured, anchor=replace(anchor, noise=None))


def _finding(clause: Clause, at: int, pairs: Pairs) -> Finding:
    error, limit = (None if column is None else float(column[at]) for column in (clause.error, clause.limit))
    request, step = int(pairs.requests[at]), int(pairs.steps[at])
    return Finding(clause.kind, clause.describe(at), request, step, error=error, limit=limit)


def _order(finding: Finding) -> tuple[int, int]:
    return finding.request or 0, finding.step or 0


def _ratio(error: Floats, limit: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(error == 0, 0.0, error / limit)


def _share(pooled: Finding) -> float:
    return float(_ratio(np.array(pooled.error), np.array(pooled.limit)))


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
    if candidate.left_out is not None and 1 - candidate.left_out.mean() < MIN_FREE_RUN_SHARE:
        unread = f"{candidate.left_out.sum()} of its {len(candidate.tokens)} steps could not be read"
        return (
            f"{unread}; make sure that it has MODEL's tokenizer, and lists as many tokens as were asked for",
        )
    compared, possible = int((pairs.steps > 0).sum()), len(reference.tokens) - reference.request_count
    if candidate.forced or compared >= MIN_FREE_RUN_SHARE * possible:
        return ()
    return (
        f"the free run left the reference so early that only {compared} of {possible} decode steps "
        "could be compared; use more prompts or fewer steps",
    )


def _too_few_routed(aligned: Pairs, compared: Pairs) -> tuple[str, ...]:
    if len(compared) >= MIN_ROUTED_SHARE * len(aligned):
        return ()
    return (
        f"near ties sent so many tokens to other experts that only {len(compared)} of {len(aligned)} steps "
        "could be compared with the stored ones; use `graphparity check`, whose oracle follows them",
    )


def _mostly_widened(tolerance: Tolerance, tally: Tally) -> tuple[Doubt, ...]:
    """Only noise from several runs is coarse enough for this to hide a fault."""
    if not (isinstance(tolerance, Measured) and tolerance.noise.runs > 1 and 2 * tally.jumpy > tally.steps):
        return ()
    return doubting(
        Code.WIDENED,
        "the choice of experts or keys cannot be read, so near ties widened most limits, "
        "and no float32 twin ran; check it with its twin, or with --dtype float32",
    )


def _bits_unknown(tolerance: Tolerance, candidate: Trace) -> tuple[str, ...]:
    unknown = isinstance(tolerance, Fixed) and tolerance.exact and candidate.tokens_only
    return ("the candidate gives no true log-probabilities, so no bits could be compared",) if unknown else ()


def _unknown_gaps(ours: Compared, theirs: Compared, demands: Demands) -> tuple[str, ...]:
    """A doubt for flips that only a bound lets through: the true gap may be of any size."""
    if theirs.trace.tokens_only:
        return ()
    known = clauses.value_given(ours, theirs)[1] & clauses.value_given(theirs, ours)[1] | demands.ties
    if known.all():
        return ()
    return (
        f"at {(~known).sum()} of {len(known)} steps the sides chose different tokens, and one is outside the "
        "other side's top K, so the size of the error is unknown; use a larger --top-k",
    )


def compared_top_k(reference: Trace, candidate: Trace) -> int:
    """How many of the reference's top tokens the candidate can be held to."""
    listed = candidate.top_ids if candidate.probe_logprobs is None else candidate.probe_logprobs
    return int(min(reference.top_ids.shape[1], listed.shape[1]))
