"""Runs the sides that show a reference's noise: the oracle, or else harmless variants of the reference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Finding
from graphparity.base.precisions import DTYPES, FULL_PRECISION, QUANTIZED
from graphparity.base.words import Progress
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, UsageError, WrongReference
from graphparity.flow.preflight import vocabulary_clash
from graphparity.flow.side import Plan, RunnerFactory, following, run_side
from graphparity.judges.pairs import align, with_place
from graphparity.judges.routes import can_follow, routes_taken, with_followed
from graphparity.judges.run import Side
from graphparity.mode import Mode, Stage
from graphparity.runner import Facts, RunSpec
from graphparity.stats.constants import MOST_DECLARED_NOISE, PRECISIONS, USUAL_LOGIT
from graphparity.stats.measure import measure_rounding
from graphparity.stats.noise import Measured, implausible, measure_noise, probe_errors
from graphparity.trace import Trace
from graphparity.workers.accelerator import spare_accelerator

DECLARED = "rounded_to"  # in the oracle's provenance, if the noise is that of a declared precision
_oracle_runner: RunnerFactory = registry.ORACLE_RUNNER


def measure_tolerance(case: Case, reference: Side, progress: Progress) -> Measured:
    facts = reference.facts
    if facts.unmeasurable:
        raise UsageError(f"{facts.unmeasurable}, so give the checkpoint as MODEL, with --reference eager")
    if facts.variants:
        return _by_variants(case, reference, facts.variants, progress)
    try:
        oracle = run_oracle(case, reference, progress, following(reference, partial(_admit, case, facts)))
    except (CouldNotRun, UsageError) as failure:
        if not facts.fallback_variants:
            raise
        measured = _by_variants(case, reference, facts.fallback_variants, progress)
        source = f"{measured.noise.source}; no oracle: {failure}"
        return replace(measured, noise=replace(measured.noise, source=source))
    source = f"the reference against a {oracle.facts.provenance['dtype']} oracle"
    measured = measure_rounding(
        reference.workload, reference.trace, oracle.trace, facts.precision or case.dtype, source
    )
    if problem := implausible(measured.noise):
        raise _wrong_reference(problem, reference, oracle.trace)
    return replace(measured, strict_prefill=case.strict_prefill, oracle_provenance=oracle.facts.provenance)


def _wrong_reference(problem: str, reference: Side, oracle: Trace) -> WrongReference:
    trace, rows = reference.trace, np.arange(len(reference.trace.tokens))
    errors = np.abs(probe_errors(oracle, rows, trace, rows, trace.top_ids)[0]).max(axis=1)
    request = int(np.searchsorted(trace.offsets, row := int(errors.argmax()), side="right")) - 1
    step = row - int(trace.offsets[request])
    place = with_place(Finding("", "", request, step), reference.workload, trace).place
    return WrongReference(
        f"{problem}; it is furthest off at {place}, by {errors[row]:.2g}", "", request, step
    )


def measure_declared(case: Case, reference: Side, precision: str, progress: Progress) -> Measured:
    """The limits for a candidate of this precision, from the plain model when it is rounded so."""
    plan = following(reference, partial(_admit, case, reference.facts))
    oracle = run_oracle(case, reference, progress, plan, precision=precision)
    source = f"the plain model in {precision} against a {oracle.facts.provenance['dtype']} oracle"
    measured = measure_rounding(reference.workload, reference.trace, oracle.trace, precision, source, True)
    each = measured.anchor.noise
    if implausible(measured.noise) or (each is not None and np.median(each) > MOST_DECLARED_NOISE):
        raise CouldNotRun(
            f"{precision} rounds {case.model} so coarsely that it would hide any fault; use more bits"
        )
    provenance = oracle.facts.provenance | {DECLARED: precision}
    return replace(measured, strict_prefill=case.strict_prefill, oracle_provenance=provenance)


def is_coarser(precision: str, than: str) -> bool:
    if precision in QUANTIZED or than in QUANTIZED:
        return precision != than and precision in QUANTIZED
    return PRECISIONS[precision].fraction_bits < PRECISIONS[than].fraction_bits


def follow_routes(
    case: Case, reference: Side, measured: Measured, candidate: Trace, progress: Progress
) -> Measured:
    """The same limits, with the oracle run again on each request where the candidate's routes differ."""
    workload, ours = reference.workload, measured.anchor.routes
    if not (ours and candidate.routes and can_follow(measured, candidate)):
        return measured
    theirs = routes_taken(workload, ours, candidate.routes, align(reference.trace, candidate))
    numbers = [n for n in range(len(workload.requests)) if (ours.of_request(n) != theirs.of_request(n)).any()]
    if not numbers:
        return measured
    plan = workload.only(numbers), replace(reference.guide(), routes=theirs).only(numbers)
    oracle = run_oracle(case, reference, progress, lambda facts, encode: plan, "the candidate's routes")
    return with_followed(measured, workload, numbers, oracle.trace)


def _admit(case: Case, reference: Facts, oracle: Facts) -> None:
    if clash := vocabulary_clash(reference, oracle):
        raise CouldNotRun(f"{case.model} is not the reference's model: {clash}")


def run_oracle(
    case: Case,
    reference: Side,
    progress: Progress,
    plan: Plan,
    variant: str | None = None,
    precision: str | None = None,
) -> Side:
    if engine_of(reference.mode) and (dtype := reference.facts.provenance.get("dtype")) in DTYPES:
        case = replace(case, dtype=dtype)  # the weights as the engine rounded them
    patches = Mode(reference.mode.at(Stage.MODEL) if reference.facts.changed_weights else ())
    spec = RunSpec(case, patches, variant, role="oracle", precision=precision)
    has_let_go = engine_of(reference.mode) and case.device == Case.device and not reference.facts.remote
    if has_let_go and (device := spare_accelerator(case)):
        with suppress(CouldNotRun):  # another job may fill it, and the CPU is only slower
            return run_side(replace(spec, case=replace(case, device=device)), plan, progress, _oracle_runner)
    return run_side(spec, plan, progress, _oracle_runner)


def _by_variants(case: Case, reference: Side, variants: tuple[str, ...], progress: Progress) -> Measured:
    anchor, samples = reference.trace, []
    for variant in variants:
        spec = RunSpec(case, case.reference, variant, role="reference")
        samples.append(sample := run_side(spec, following(reference), progress).trace)
        if not sample.forced and not np.array_equal(sample.tokens, anchor.tokens):
            raise CouldNotRun(
                f"{spec.name} cannot be forced, and wrote other tokens, so its noise is unknown; give --atol"
            )
    return by_samples(
        case, reference, samples, f"the largest effect on the reference of {', '.join(variants)}"
    )


def by_samples(
    case: Case, reference: Side, samples: Sequence[Trace], source: str, around: Trace | None = None
) -> Measured:
    """Limits about the reference, from the distance of `samples` to it, or to `around`."""
    anchor = reference.trace
    if anchor.logit_scale is None:
        anchor = replace(anchor, logit_scale=np.full(len(anchor.tokens), USUAL_LOGIT))
    # An engine's kernels may be as coarse as half precision, whatever its dtype.
    precision = reference.facts.precision or ("float16" if case.dtype == FULL_PRECISION else case.dtype)
    if precision != case.dtype and not reference.facts.precision:
        source += f"; with {precision}'s floor, since the engine names no precision"
    centre = around or anchor
    noise = measure_noise(centre, samples, centre.top_ids, precision, source)
    return _plausible(Measured(anchor, noise, case.strict_prefill))


def _plausible(measured: Measured) -> Measured:
    if problem := implausible(measured.noise):
        raise CouldNotRun(problem)
    return measured
