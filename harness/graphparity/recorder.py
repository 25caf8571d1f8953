"""Runs one side alone, for a comparison that happens elsewhere."""

from dataclasses import replace

import numpy as np

from graphparity.baseline import run_baseline
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.mode import Traits
from graphparity.recording import ELSEWHERE, Recording, require_same_vocabulary
from graphparity.rule.evidence import weigh_evidence
from graphparity.rule.tolerance import Measured
from graphparity.runner import UNKNOWN_VOCABULARY, Facts, RunSpec
from graphparity.trace import Features, Trace
from graphparity.workers.worker import Progress, open_runner
from graphparity.workloads.shapes import aim
from graphparity.workloads.workload import Workload


def record_free(case: Case, traits: Traits, progress: Progress) -> Recording:
    """With its noise, unless the case has a fixed tolerance."""
    baseline = run_baseline(case, aim(traits), progress)
    measured = baseline.tolerance if isinstance(baseline.tolerance, Measured) else None
    return replace(_recording(case, baseline.workload, baseline.reference, baseline.facts), measured=measured)


def record_guided(case: Case, reference: Recording, progress: Progress) -> Recording:
    guide, side = reference.trace.guide(), case.reference
    spec = RunSpec(replace(case, modes=(side,), reference=ELSEWHERE), side)
    with open_runner(spec, f"the candidate ({side})", progress) as runner:
        facts: Facts = runner.ask("describe")
        require_same_vocabulary(reference.vocabulary, _vocabulary(facts))
        trace: Trace = runner.ask("run", reference.workload, guide)
    counts = np.diff(trace.offsets).tolist()
    rows = [guide.row(request, step) for request, count in enumerate(counts) for step in range(count)]
    return replace(
        _recording(case, reference.workload, trace, facts),
        fed=guide.tokens[rows] if trace.forced else None,
        probe_ids=None if trace.probe_logprobs is None else guide.probes[rows],
    )


def _recording(case: Case, workload: Workload, trace: Trace, facts: Facts) -> Recording:
    """Evidence is weighed here, for the other machine may not know this mode."""
    mode, engine, rows = case.reference, engine_of(case.reference), np.arange(len(trace.tokens))
    evidence = weigh_evidence(mode, trace, rows)
    features: Features = trace.features if engine else {str(part): True for part in mode.parts}
    if "hardware" in facts.provenance:
        features = features | {"hardware": str(facts.provenance["hardware"])}
    stated = case.dtype if engine is None or engine.follows_dtype else ""
    return Recording(
        facts.engine,
        workload,
        replace(trace, features=features, counts=evidence.by_part, doubts=evidence.doubts),
        model=case.model,
        mode=str(mode),
        dtype=facts.provenance.get("dtype", stated),
        vocabulary=_vocabulary(facts),
        waive_evidence=bool(engine and engine.waive_evidence),
        provenance=facts.provenance,
    )


def _vocabulary(facts: Facts) -> int | None:
    return None if facts.vocabulary == UNKNOWN_VOCABULARY else facts.vocabulary
