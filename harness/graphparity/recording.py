"""One side of a check, apart from the other, and the verdict on two of them. It needs numpy alone."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphparity import __version__, registry
from graphparity.case import Case
from graphparity.completions import TOKENS_ONLY
from graphparity.errors import UsageError
from graphparity.mode import Mode, Part, Stage
from graphparity.result import Check, Result, Verdict
from graphparity.rule.align import align
from graphparity.rule.compare import compare
from graphparity.rule.evidence import contrast
from graphparity.rule.tolerance import Fixed, Measured, Tolerance, fixed_tolerance
from graphparity.trace import Features, Ints, Trace
from graphparity.workloads.workload import Workload

_TOKENS_ONLY = "the candidate has no log-probabilities, so only tokens were compared"


@dataclass(frozen=True)
class _Elsewhere(Part):
    name = "elsewhere"
    stage = Stage.ENGINE


# A case has two sides. In one that is recorded, `reference` is the side that runs, and this is the other.
ELSEWHERE = Mode((_Elsewhere(),))


@dataclass(frozen=True, eq=False)
class Recording:
    engine: str
    workload: Workload
    trace: Trace  # its evidence is in its features, counts and doubts
    model: str = ""
    mode: str = ""
    dtype: str = ""
    vocabulary: int | None = None
    fed: Ints | None = None  # [steps] the token that followed each step, if it was forced
    probe_ids: Ints | None = None  # [steps, probes]
    measured: Measured | None = None  # a reference's own noise
    waive_evidence: bool = False
    provenance: dict[str, Any] = field(default_factory=dict)


def given_tolerance(atol: float | None, decode_atol: float | None) -> Fixed | None:
    """Validated, and completed, as those of any case are."""
    return fixed_tolerance(Case.build(model="traces", modes=[ELSEWHERE], atol=atol, decode_atol=decode_atol))


def choose_tolerance(
    reference: Recording, candidate: Recording, fixed: Fixed | None, strict: bool
) -> Tolerance:
    if fixed:
        return fixed
    for what in ("engine", "dtype"):
        if (ours := getattr(reference, what)) != (theirs := getattr(candidate, what)):
            raise UsageError(
                f"the traces differ in {what} ({ours or 'unknown'} and {theirs or 'unknown'}), "
                "so the tolerance is yours to choose; give --atol"
            )
    if reference.measured is None:
        raise UsageError(
            "the reference's trace holds no measured noise; give --atol, or record it with its noise"
        )
    return replace(reference.measured, strict_prefill=strict)


def judge_recordings(
    reference: Recording, candidate: Recording, tolerance: Tolerance, how_to_waive: str
) -> Result:
    _require_one_workload(reference, candidate)
    trace = _with_true_probes(reference, candidate)
    comparison = compare(reference.workload, reference.trace, trace, tolerance)
    shown = contrast(_known_of(reference, candidate), trace.features, candidate.waive_evidence, how_to_waive)
    theirs = (f"in the reference, {doubt}" for doubt in reference.trace.doubts)
    reasons = (*comparison.doubts, *trace.doubts, *theirs) or (() if comparison.findings else shown.doubts)
    unsaid = trace.tokens_only and TOKENS_ONLY not in trace.notes  # another engine wrote it
    check = Check(
        candidate.model,
        candidate.mode,
        candidate.dtype,
        Verdict.of(comparison.findings, reasons),
        findings=comparison.findings,
        reasons=reasons,
        notes=trace.notes + (_TOKENS_ONLY,) * unsaid + shown.notes,
        engine=candidate.engine,
        tally=comparison.tally,
        noise=tolerance.noise if isinstance(tolerance, Measured) else None,
        evidence=trace.counts,
        provenance={**candidate.provenance, "graphparity": __version__, "reference": reference.provenance},
        workload=reference.workload,
        workload_digest=reference.workload.digest,
    )
    return Result((check,))


def require_same_vocabulary(ours: int | None, theirs: int | None) -> None:
    if ours and theirs and ours != theirs:
        raise UsageError(f"the two sides need the same vocabulary, but have {ours} and {theirs} token ids")


def _require_one_workload(reference: Recording, candidate: Recording) -> None:
    require_same_vocabulary(reference.vocabulary, candidate.vocabulary)
    if reference.trace.forced:
        raise UsageError("the reference was forced by another trace; name first the one that ran free")
    ours, theirs = ([request.prompt for request in side.workload.requests] for side in (reference, candidate))
    if len(ours) != len(theirs):
        raise UsageError(f"the sides have {len(ours)} and {len(theirs)} requests; give both the same prompts")
    for number, (prompt, other) in enumerate(zip(ours, theirs, strict=True)):
        if prompt != other:
            raise UsageError(f"request {number} has another prompt on each side; give both the same prompts")
        if candidate.fed is not None:
            fed = candidate.fed[candidate.trace.span(number)][:-1]  # the last token is never fed
            expected = reference.trace.tokens[reference.trace.span(number)]
            if not np.array_equal(fed[: len(expected)], expected[: len(fed)]):
                raise UsageError(
                    f"request {number} was fed other tokens than this reference's; record it with --guide"
                )


def _with_true_probes(reference: Recording, candidate: Recording) -> Trace:
    """Probes are paired by position, so those that another trace chose are left out."""
    pairs, asked = align(reference.trace, candidate.trace), candidate.probe_ids
    ours = reference.trace.top_ids[pairs.reference_rows]
    true = asked is not None and np.array_equal(asked[pairs.candidate_rows], ours)
    return candidate.trace if true else replace(candidate.trace, probe_logprobs=None)


def _known_of(reference: Recording, candidate: Recording) -> Features | None:
    if reference.engine != candidate.engine:
        return None
    if reference.engine == registry.IN_PROCESS_ENGINE:  # it lists all that it used
        return dict.fromkeys(candidate.trace.features, False) | reference.trace.features
    return reference.trace.features
