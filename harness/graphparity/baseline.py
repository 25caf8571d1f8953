"""The reference's side of a check: the workload, its trace, and the tolerance. One serves many modes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphparity import registry
from graphparity.answers import check_answers
from graphparity.case import DTYPES, FULL_PRECISION, Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, UsageError
from graphparity.mode import Mode, Traits
from graphparity.pairing import Spelling, spelling_of, vocabulary_clash
from graphparity.result import Finding
from graphparity.rule.compare import unfit_reference
from graphparity.rule.noise import implausible, measure_noise
from graphparity.rule.tolerance import Fixed, Measured, Tolerance, fixed_tolerance
from graphparity.runner import Facts, RunSpec
from graphparity.schema import to_data
from graphparity.trace import Trace
from graphparity.workers.worker import Progress, Worker, open_runner
from graphparity.workloads.build import build_workload
from graphparity.workloads.shapes import aim
from graphparity.workloads.workload import Workload

# An engine gives no logits, yet their size sets the floor of a limit. SmolLM2's largest is about this.
_USUAL_LOGIT = 16.0
_SHOWN_PROMPT_TOKENS = 128


@dataclass(frozen=True, eq=False)
class Baseline:
    workload: Workload
    facts: Facts
    reference: Trace
    tolerance: Tolerance
    findings: tuple[Finding, ...] = ()  # where the reference itself is not what the case expects
    spelling: Spelling = ()
    prompts: tuple[str, ...] = ()  # the end of each request's, as text


class Baselines:
    """Keeps baselines, and failures to get one, for the length of one run."""

    def __init__(self) -> None:
        self._known: dict[str, Baseline | CouldNotRun] = {}

    def get(self, case: Case, mode: Mode, progress: Progress) -> Baseline:
        traits = aim(mode.traits)
        shaping = traits if case.prompts is None else bool(traits.draft_length)
        key = json.dumps([{**to_data(case), "modes": None, "twin": None}, to_data(shaping)], sort_keys=True)
        if key not in self._known:
            self._known[key] = self.compute(key, lambda: run_baseline(case, traits, progress))
        found = self._known[key]
        if isinstance(found, CouldNotRun):
            raise found
        return found

    def compute(self, key: str, run: Callable[[], Baseline]) -> Baseline | CouldNotRun:
        """Called once for each key; a subclass may share the work between processes."""
        try:
            return run()
        except CouldNotRun as failure:
            return failure


def run_baseline(case: Case, source: Traits | Workload, progress: Progress) -> Baseline:
    """Run the reference on a given workload, or on the one built for these traits."""
    spec = RunSpec(case, case.reference)
    with open_runner(spec, f"the reference ({case.reference})", progress) as runner:
        facts: Facts = runner.ask("describe")
        if isinstance(source, Workload):
            workload = source
        else:
            workload = build_workload(case, source, facts, partial(runner.ask, "encode"))
        reference: Trace = runner.ask("run", workload, None)
        if problem := unfit_reference(workload, reference):
            raise CouldNotRun(problem)
        findings: tuple[Finding, ...] = ()
        if case.golden_answers:
            findings = check_answers(case.golden_answers, workload, reference, partial(runner.ask, "decode"))
        baseline = Baseline(
            workload,
            facts,
            reference,
            Fixed(),
            findings,
            spelling_of(runner),
            _prompt_texts(workload, runner),
        )
    return replace(baseline, tolerance=fixed_tolerance(case) or _measure(spec, baseline, progress))


def _prompt_texts(workload: Workload, runner: Worker) -> tuple[str, ...]:
    ends = [request.prompt[-_SHOWN_PROMPT_TOKENS:] for request in workload.requests]
    try:
        texts = runner.ask("decode", ends)
    except (UsageError, CouldNotRun):  # they are only for show
        return ()
    cut = (len(request.prompt) > _SHOWN_PROMPT_TOKENS for request in workload.requests)
    return tuple("…" * is_cut + text for is_cut, text in zip(cut, texts, strict=True))


def _measure(spec: RunSpec, unmeasured: Baseline, progress: Progress) -> Measured:
    facts = unmeasured.facts
    if facts.unmeasurable:
        raise UsageError(f"{facts.unmeasurable}, so the tolerance is yours to choose; give --atol")
    if facts.variants:
        return _by_variants(spec, unmeasured, facts.variants, progress)
    try:
        anchor, oracle_dtype = _run_oracle(spec.case, unmeasured, progress)
    except (CouldNotRun, UsageError) as failure:
        if not facts.fallback_variants:
            raise
        measured = _by_variants(spec, unmeasured, facts.fallback_variants, progress)
        source = f"{measured.noise.source}; no oracle: {failure}"
        return replace(measured, noise=replace(measured.noise, source=source))
    source = f"the reference against a {oracle_dtype} oracle"
    reference, precision = unmeasured.reference, facts.precision or spec.case.dtype
    noise = measure_noise(anchor, [reference], reference.top_ids, precision, source)
    return _plausible(Measured(anchor, noise, spec.case.strict_prefill))


def _run_oracle(case: Case, unmeasured: Baseline, progress: Progress) -> tuple[Trace, str]:
    facts = unmeasured.facts
    if engine_of(case.reference) and facts.provenance.get("dtype") in DTYPES:
        case = replace(case, dtype=facts.provenance["dtype"])  # the weights as the engine rounded them
    with open_runner(RunSpec(case, Mode()), "the oracle", progress, registry.ORACLE_RUNNER) as runner:
        oracle: Facts = runner.ask("describe")
        if clash := vocabulary_clash(facts, oracle, (unmeasured.spelling, spelling_of(runner))):
            raise CouldNotRun(f"{case.model} is not the reference's model: {clash}")
        anchor: Trace = runner.ask("run", unmeasured.workload, unmeasured.reference.guide())
    return anchor, oracle.provenance["dtype"]


def _by_variants(
    spec: RunSpec, unmeasured: Baseline, variants: tuple[str, ...], progress: Progress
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
