"""Runs the sides that show a reference's noise: the oracle, or else harmless variants of the reference."""

from dataclasses import replace

import numpy as np

from graphparity.base import registry
from graphparity.base.case import DTYPES, FULL_PRECISION, Case
from graphparity.base.engine import engine_of
from graphparity.base.errors import CouldNotRun, UsageError
from graphparity.base.mode import Mode
from graphparity.base.runner import Facts, RunSpec
from graphparity.flow.preflight import vocabulary_clash
from graphparity.flow.side import RunnerFactory, Side, following, run_side
from graphparity.rule.noise import implausible, measure_noise
from graphparity.rule.tolerance import Measured
from graphparity.workers.worker import Progress

# An engine gives no logits, yet their size sets the floor of a limit. SmolLM2's largest is about this.
_USUAL_LOGIT = 16.0


_oracle_runner: RunnerFactory = registry.ORACLE_RUNNER


def measure_tolerance(case: Case, reference: Side, progress: Progress) -> Measured:
    facts = reference.facts
    if facts.unmeasurable:
        raise UsageError(f"{facts.unmeasurable}, so the tolerance is yours to choose; give --atol")
    if facts.variants:
        return _by_variants(case, reference, facts.variants, progress)
    try:
        oracle = _run_oracle(case, reference, progress)
    except (CouldNotRun, UsageError) as failure:
        if not facts.fallback_variants:
            raise
        measured = _by_variants(case, reference, facts.fallback_variants, progress)
        source = f"{measured.noise.source}; no oracle: {failure}"
        return replace(measured, noise=replace(measured.noise, source=source))
    source = f"the reference against a {oracle.facts.provenance['dtype']} oracle"
    trace, precision = reference.trace, facts.precision or case.dtype
    noise = measure_noise(oracle.trace, [trace], trace.top_ids, precision, source)
    return _plausible(Measured(oracle.trace, noise, case.strict_prefill, oracle.facts.provenance))


def _run_oracle(case: Case, reference: Side, progress: Progress) -> Side:
    def admit(oracle: Facts) -> None:
        if clash := vocabulary_clash(reference.facts, oracle):
            raise CouldNotRun(f"{case.model} is not the reference's model: {clash}")

    if engine_of(case.reference) and (dtype := reference.facts.provenance.get("dtype")) in DTYPES:
        case = replace(case, dtype=dtype)  # the weights as the engine rounded them
    return run_side(
        RunSpec(case, Mode(), role="oracle"), following(reference, admit), progress, _oracle_runner
    )


def _by_variants(case: Case, reference: Side, variants: tuple[str, ...], progress: Progress) -> Measured:
    anchor, samples = reference.trace, []
    for variant in variants:
        spec = RunSpec(case, case.reference, variant, role="reference")
        samples.append(sample := run_side(spec, following(reference), progress).trace)
        if not sample.forced and not np.array_equal(sample.tokens, anchor.tokens):
            raise CouldNotRun(
                f"{spec.name} cannot be forced, and wrote other tokens, so its noise is unknown; give --atol"
            )
    if anchor.logit_scale is None:
        anchor = replace(anchor, logit_scale=np.full(len(anchor.tokens), _USUAL_LOGIT))
    source = f"the largest effect on the reference of {', '.join(variants)}"
    # Rounding that jumps is as coarse as half precision, whatever the dtype.
    precision = reference.facts.precision or ("float16" if case.dtype == FULL_PRECISION else case.dtype)
    noise = measure_noise(anchor, samples, anchor.top_ids, precision, source)
    return _plausible(Measured(anchor, noise, case.strict_prefill))


def _plausible(measured: Measured) -> Measured:
    if problem := implausible(measured.noise):
        raise CouldNotRun(problem)
    return measured
