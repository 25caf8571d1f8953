"""The reference's side of a check: the workload, its trace, and the tolerance. One serves many modes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from graphparity import registry
from graphparity.answers import check_answers
from graphparity.case import FULL_PRECISION, Case
from graphparity.errors import CouldNotRun
from graphparity.mode import Mode, Traits
from graphparity.result import Finding
from graphparity.rule.compare import unfit_reference
from graphparity.rule.noise import implausible, measure_noise
from graphparity.rule.tolerance import Measured, Tolerance, fixed_tolerance
from graphparity.runner import Facts, RunSpec
from graphparity.schema import to_data
from graphparity.trace import Trace
from graphparity.workers.worker import Progress, open_runner
from graphparity.workloads.build import build_workload
from graphparity.workloads.shapes import aim
from graphparity.workloads.workload import Workload


@dataclass(frozen=True, eq=False)
class Baseline:
    workload: Workload
    facts: Facts
    reference: Trace
    tolerance: Tolerance
    findings: tuple[Finding, ...] = ()  # where the reference itself is not what the case expects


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
    tolerance = fixed_tolerance(case) or _measure(spec, workload, facts, reference, progress)
    return Baseline(workload, facts, reference, tolerance, findings)


def _measure(
    spec: RunSpec, workload: Workload, facts: Facts, reference: Trace, progress: Progress
) -> Measured:
    case, guide = spec.case, reference.guide()
    if facts.variants:
        anchor, samples = reference, []
        for variant in facts.variants:
            with open_runner(
                replace(spec, variant=variant), f"the reference with {variant}", progress
            ) as runner:
                samples.append(runner.ask("run", workload, guide))
        source = f"the largest effect on the reference of {', '.join(facts.variants)}"
        # Rounding that jumps is as coarse as half precision, whatever the dtype.
        precision = "float16" if case.dtype == FULL_PRECISION else case.dtype
    else:
        with open_runner(RunSpec(case, Mode()), "the oracle", progress, registry.ORACLE_RUNNER) as runner:
            source = f"the reference against a {runner.ask('describe').provenance['dtype']} oracle"
            anchor = runner.ask("run", workload, guide)
        samples, precision = [reference], case.dtype
    noise = measure_noise(anchor, samples, guide.probes, precision, source)
    if problem := implausible(noise):
        raise CouldNotRun(problem)
    return Measured(anchor, noise, case.strict_prefill)
