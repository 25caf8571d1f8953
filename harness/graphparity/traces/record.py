"""Runs one side alone, for a comparison that happens elsewhere. Its case has no modes, only a reference."""

from dataclasses import replace
from functools import partial

import numpy as np

from graphparity.base.case import Case
from graphparity.base.engine import engine_of
from graphparity.base.part import Traits
from graphparity.base.rule_number import under_rule
from graphparity.base.runner import UNKNOWN_VOCABULARY, RunSpec
from graphparity.base.trace import Features
from graphparity.flow.baseline import LiveBaseline, aimed_at
from graphparity.flow.preflight import require_one_vocabulary
from graphparity.flow.side import Side, following, run_side
from graphparity.rule.evidence import weigh_evidence
from graphparity.rule.tolerance import Measured
from graphparity.traces.file import Recording
from graphparity.workers.worker import Progress


def record_free(case: Case, traits: Traits, progress: Progress) -> Recording:
    """Record a side that decodes freely, with its noise unless the case has a fixed tolerance."""
    baseline = LiveBaseline(case, aimed_at(case, traits), progress)
    measured = tolerance if isinstance(tolerance := baseline.tolerance, Measured) else None
    return replace(_recording(case, baseline.reference), measured=measured)


def record_guided(case: Case, recording: Recording, progress: Progress) -> Recording:
    case, reference = under_rule(case, recording.rule), recording.side("the guide")
    plan = following(reference, admit=partial(require_one_vocabulary, reference.facts))
    side, guide = run_side(RunSpec(case, case.reference), plan, progress), reference.guide()
    counts = np.diff(side.trace.offsets).tolist()
    rows = [guide.row(request, step) for request, count in enumerate(counts) for step in range(count)]
    return replace(
        _recording(case, side),
        rule=recording.rule,
        fed=guide.tokens[rows] if side.trace.forced else None,
        probe_ids=None if side.trace.probe_logprobs is None else guide.probes[rows],
    )


def _recording(case: Case, side: Side) -> Recording:
    """A side as a recording. Evidence is weighed here, for the other machine may not know this mode."""
    facts, trace, engine = side.facts, side.trace, engine_of(side.mode)
    evidence = weigh_evidence(side.mode, trace, np.arange(len(trace.tokens)))
    features: Features = trace.features if engine else {str(part): True for part in side.mode.parts}
    if "hardware" in facts.provenance:
        features = features | {"hardware": str(facts.provenance["hardware"])}
    stated = case.dtype if engine is None or engine.follows_dtype else ""
    return Recording(
        facts.engine,
        side.workload,
        replace(trace, features=features, counts=evidence.by_part, doubts=evidence.doubts),
        model=case.model,
        mode=str(side.mode),
        dtype=facts.provenance.get("dtype", stated),
        vocabulary=None if facts.vocabulary == UNKNOWN_VOCABULARY else facts.vocabulary,
        waive_evidence=bool(engine and engine.waive_evidence),
        provenance=facts.provenance,
    )
