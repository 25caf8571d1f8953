"""Runs the sides that show a reference's noise: the oracle, or else harmless variants of the reference."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from graphparity import registry
from graphparity.case import DTYPES, FULL_PRECISION, Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, UsageError
from graphparity.mode import Mode
from graphparity.pairing import spelling_of, vocabulary_clash
from graphparity.rule.noise import implausible, measure_noise
from graphparity.rule.tolerance import Measured
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Trace
from graphparity.workers.worker import Progress, open_runner

if TYPE_CHECKING:
    from graphparity.baseline import Baseline

# An engine gives no logits, yet their size sets the floor of a limit. SmolLM2's largest is about this.
_USUAL_LOGIT = 16.0


def measure_tolerance(case: Case, unmeasured: "Baseline", progress: Progress) -> Measured:
    spec, facts = RunSpec(case, case.reference), unmeasured.facts
    if facts.unmeasurable:
        raise UsageError(f"{facts.unmeasurable}, so the tolerance is yours to choose; give --atol")
    if facts.variants:
        return _by_variants(spec, unmeasured, facts.variants, progress)
    try:
        anchor, oracle = _run_oracle(case, unmeasured, progress)
    except (CouldNotRun, UsageError) as failure:
        if not facts.fallback_variants:
            raise
        measured = _by_variants(spec, unmeasured, facts.fallback_variants, progress)
        source = f"{measured.noise.source}; no oracle: {failure}"
        return replace(measured, noise=replace(measured.noise, source=source))
    source = f"the reference against a {oracle.provenance['dtype']} oracle"
    reference, precision = unmeasured.reference, facts.precision or case.dtype
    noise = measure_noise(anchor, [reference], reference.top_ids, precision, source)
    return _plausible(Measured(anchor, noise, case.strict_prefill, oracle.provenance))


def _run_oracle(case: Case, unmeasured: "Baseline", progress: Progress) -> tuple[Trace, Facts]:
    facts = unmeasured.facts
    if engine_of(case.reference) and facts.provenance.get("dtype") in DTYPES:
        case = replace(case, dtype=facts.provenance["dtype"])  # the weights as the engine rounded them
    with open_runner(RunSpec(case, Mode()), "the oracle", progress, registry.ORACLE_RUNNER) as runner:
        oracle: Facts = runner.ask("describe")
        if clash := vocabulary_clash(facts, oracle, (unmeasured.spelling, spelling_of(runner))):
            raise CouldNotRun(f"{case.model} is not the reference's model: {clash}")
        anchor: Trace = runner.ask("run", unmeasured.workload, unmeasured.reference.guide())
    return anchor, oracle


def _by_variants(
    spec: RunSpec, unmeasured: "Baseline", variants: tuple[str, ...], progress: Progress
) -> Measured:
    case, anchor, guide, samples = spec.case, unmeasured.reference, unmeasured.reference.guide(), []
    for variant in variants:
        name = f"the reference with {variant}"
        with open_runner(replace(spec, variant=variant), name, progress) as runner:
            samples.append(sample := runner.ask("run", unmeasured.workload, guide))
        if not sample.forced and not np.array_equal(sample.tokens, anchor.tokens):
            raise CouldNotRun(
                f"{name} cannot be forced, and wrote other tokens, so its noise is unknown; give --atol"
            )
    if anchor.logit_scale is None:
        anchor = replace(anchor, logit_scale=np.full(len(anchor.tokens), _USUAL_LOGIT))
    source = f"the largest effect on the reference of {', '.join(variants)}"
    # Rounding that jumps is as coarse as half precision, whatever the dtype.
    precision = unmeasured.facts.precision or ("float16" if case.dtype == FULL_PRECISION else case.dtype)
    noise = measure_noise(anchor, samples, guide.probes, precision, source)
    return _plausible(Measured(anchor, noise, case.strict_prefill))


def _plausible(measured: Measured) -> Measured:
    if problem := implausible(measured.noise):
        raise CouldNotRun(problem)
    return measured
