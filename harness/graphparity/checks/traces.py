"""Sides that run apart: each is recorded as a trace, and two traces are compared with numpy alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Judgement
from graphparity.base.precisions import DTYPES, canonical_precision
from graphparity.base.words import Progress
from graphparity.case import Case
from graphparity.checks.greedy import compared, judged
from graphparity.engine import engine_of
from graphparity.errors import UsageError
from graphparity.flow.baseline import LiveBaseline, StoredBaseline, aimed_at
from graphparity.flow.measuring import DECLARED, is_coarser
from graphparity.flow.preflight import require_one_vocabulary, require_same_prompts
from graphparity.flow.side import following, run_side
from graphparity.flow.twin import without_twin
from graphparity.judges.evidence import weigh_evidence
from graphparity.judges.pairs import align
from graphparity.judges.run import Side, Waiver
from graphparity.mode import Traits
from graphparity.results.check import OpenCheck
from graphparity.results.result import Result
from graphparity.runner import RunSpec
from graphparity.stats.noise import Tolerance, fixed_tolerance
from graphparity.store.baseline import Recording
from graphparity.trace import Features, Trace

_HOW_TO_WAIVE = "if you know that it did, add --waive-evidence"


def record_free(case: Case, traits: Traits, progress: Progress, precision: str | None = None) -> Recording:
    """Record a side that decodes freely, with its noise, or that of a coarser `precision`."""
    baseline = LiveBaseline(case, aimed_at(case, traits), progress)
    if precision and is_coarser(precision, case.dtype):
        baseline = baseline.at(precision, progress)
    return _recording(case, baseline.reference, baseline.tolerance)


def record_guided(case: Case, recording: Recording, progress: Progress) -> Recording:
    case, reference = recording.vintage.applied(case), recording.side("the guide")
    plan = following(reference, admit=partial(require_one_vocabulary, reference.facts))
    side, guide = run_side(RunSpec(case, case.reference), plan, progress), reference.guide()
    counts = np.diff(side.trace.offsets).tolist()
    rows = [guide.row(request, step) for request, count in enumerate(counts) for step in range(count)]
    return replace(
        _recording(case, side),
        vintage=recording.vintage,
        fed=guide.tokens[rows] if side.trace.forced else None,
        probe_ids=None if side.trace.probe_logprobs is None else guide.probes[rows],
    )


def _recording(case: Case, side: Side, tolerance: Tolerance | None = None) -> Recording:
    """Evidence is weighed here, for the other machine may not know this mode."""
    facts, trace, engine = side.facts, side.trace, engine_of(side.mode)
    said = weigh_evidence(side.mode, trace, np.arange(len(trace.tokens)))
    features: Features = trace.features if engine else {str(part): True for part in side.mode.parts}
    if engine and engine.is_port:
        features = features | {str(engine): True}
    if "hardware" in facts.provenance:
        features = features | {"hardware": str(facts.provenance["hardware"])}
    trace = replace(
        trace, features=features, counts=said.evidence, doubts=tuple(each.text for each in said.doubts)
    )
    header: dict[str, Any] = {
        "model": case.model,
        "mode": str(side.mode),
        "dtype": side.dtype_under(case),
        "seed": case.seed,
    }
    header["precision"] = side.mode.precision or facts.computes_in or ""
    waived = bool(engine and engine.waive_evidence)
    return Recording.of(replace(side, trace=trace), tolerance, **header, waive_evidence=waived)


def compare_recordings(reference: Recording, candidate: Recording, options: Case) -> Result:
    """Judge two recordings. `options` gives the fixed tolerance, if any, and `strict_prefill`."""
    if not fixed_tolerance(options):
        _require_fitting_noise(reference, candidate)
    ours, theirs = reference.side("the reference"), candidate.side("the candidate")
    require_one_vocabulary(ours.facts, theirs.facts)
    require_same_prompts(ours.workload, theirs.workload)
    _require_fed_by(reference, candidate)
    if reference.workload.updates_weights and len({reference.seed, candidate.seed} - {None}) > 1:
        raise UsageError(
            "the traces have other seeds, and so other updated weights; record both with one --seed"
        )
    if reference.engine == candidate.engine == registry.IN_PROCESS_ENGINE:  # it lists all that it used
        features = dict.fromkeys(candidate.trace.features, False) | reference.trace.features
        ours = replace(ours, trace=replace(ours.trace, features=features))
    trace = _with_true_probes(reference, candidate)
    apart = [
        a.prompt != b.prompt for a, b in zip(ours.workload.requests, theirs.workload.requests, strict=True)
    ]
    if any(apart):  # turns that follow other answers
        left_out = np.repeat(apart, np.diff(trace.offsets))
        trace = replace(trace, left_out=left_out if trace.left_out is None else left_out | trace.left_out)
    if reference.model and candidate.model and reference.model != candidate.model:
        other = f"the traces name different models: {reference.model} and {candidate.model}"
        trace = replace(trace, notes=(other, *trace.notes))
    theirs = replace(theirs, trace=trace, waiver=Waiver(candidate.waive_evidence, _HOW_TO_WAIVE))
    check = OpenCheck(
        candidate.model or reference.model, candidate.mode, candidate.dtype, engine=candidate.engine
    )
    check = judged(check, compared(None, StoredBaseline(ours, reference.measured, options), theirs))
    if reference.dtype in DTYPES[1:] and check.compared_steps and not options.exact:
        check = check.headed_by(without_twin("record both sides in float32 too"))
    return Result(((check + Judgement(provenance={"reference": reference.provenance})).close(),))


def _require_fitting_noise(reference: Recording, candidate: Recording) -> None:
    """Noise holds for any engine, if an oracle measured it at the candidate's precision."""
    if not (measured := reference.measured):
        return
    given, declared = candidate.precision or candidate.dtype, measured.oracle_provenance.get(DECLARED)
    is_alike = (reference.engine, reference.dtype) == (candidate.engine, candidate.dtype) and not declared
    if is_alike and (candidate.precision in ("", reference.precision) or not measured.oracle_provenance):
        return
    if not given:
        raise UsageError(
            "the candidate's trace does not say what it computes in; give --precision, such as bfloat16"
        )
    if not measured.oracle_provenance:
        raise UsageError(
            f"no oracle had the weights of the reference ({reference.engine}), so it can judge only "
            "its own kind; record the checkpoint with --mode eager"
        )
    precision, known = canonical_precision(given), measured.noise.precision
    if is_coarser(precision, known) or declared not in (None, precision):  # too narrow, or too wide
        flag = (
            f"with --precision {precision}"
            if is_coarser(precision, reference.dtype or known)
            else "without --precision"
        )
        raise UsageError(
            f"the candidate computes in {precision}, and the reference holds the noise of {known}; "
            f"record the reference again {flag}"
        )


def _require_fed_by(reference: Recording, candidate: Recording) -> None:
    if reference.trace.forced:
        raise UsageError("the reference was forced by another trace; name first the one that ran free")
    if candidate.fed is None:
        return
    for number in range(reference.trace.request_count):
        fed = candidate.fed[candidate.trace.span(number)][:-1]  # the last token is never fed
        expected = reference.trace.tokens[reference.trace.span(number)]
        if not np.array_equal(fed[: len(expected)], expected[: len(fed)]):
            raise UsageError(
                f"request {number} was fed other tokens than this reference's; record it with --guide"
            )


def _with_true_probes(reference: Recording, candidate: Recording) -> Trace:
    """The candidate's trace, less its probes unless they are this reference's: they pair by position."""
    pairs, asked = align(reference.trace, candidate.trace), candidate.probe_ids
    ours = reference.trace.top_ids[pairs.reference_rows]
    true = asked is not None and np.array_equal(asked[pairs.candidate_rows], ours)
    return candidate.trace if true else replace(candidate.trace, probe_logprobs=None)
