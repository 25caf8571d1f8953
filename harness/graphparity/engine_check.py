"""What the flow asks beyond the usual when the candidate is an engine."""

from graphparity import registry
from graphparity.baseline import Baseline
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.mode import Mode
from graphparity.pairing import require_one_vocabulary, require_tolerance, spelling_of
from graphparity.rule.evidence import Contrast, contrast
from graphparity.runner import Facts
from graphparity.trace import Trace
from graphparity.workers.worker import Worker
from graphparity.workloads.workload import Batch, Workload


def require_comparable(case: Case, mode: Mode, baseline: Baseline, facts: Facts, runner: Worker) -> None:
    """Only a running engine can say what it is, and which token ids it has."""
    if facts.engine != baseline.facts.engine or engine_of(mode):
        require_tolerance(case, baseline.facts.engine, facts.engine)
        require_one_vocabulary(baseline.facts, facts, (baseline.spelling, spelling_of(runner)))


def engine_contrast(mode: Mode, baseline: Baseline, trace: Trace, facts: Facts) -> Contrast:
    if not (engine := engine_of(mode)):
        return Contrast()
    # An in-process reference lists no features: its paths are its evidence.
    shares_nothing = facts.engine != baseline.facts.engine or (
        facts.engine == registry.IN_PROCESS_ENGINE and not baseline.reference.features
    )
    return contrast(
        None if shares_nothing else baseline.reference.features,
        trace.features,
        engine.waive_evidence,
        f"if you know that it did, add waive_evidence=True to {engine.name}(...)",
    )


def as_run(workload: Workload, mode: Mode, facts: Facts) -> Workload:
    """An engine reloads no weights, and may split a batch. Coverage must claim neither."""
    if not engine_of(mode):
        return workload
    size = facts.largest_batch or len(workload.requests)
    return Workload(
        tuple(
            Batch(batch.requests[first : first + size])
            for batch in workload.batches
            for first in range(0, len(batch.requests), size)
        )
    )
