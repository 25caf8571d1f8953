"""The one function that judges a side: the rule, then the evidence, then the coverage."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphparity.base import __version__, registry
from graphparity.base.case import Case
from graphparity.base.check import Check, Coverage, Verdict
from graphparity.base.engine import engine_of
from graphparity.base.mode import Mode
from graphparity.base.part import Stage
from graphparity.base.rerun import rerun_command
from graphparity.base.trace import Trace
from graphparity.flow.answer_ties import with_answers
from graphparity.flow.baseline import Baseline
from graphparity.flow.blind_spots import blind_spots
from graphparity.flow.keeping import REUSED
from graphparity.flow.preflight import require_same_prompts
from graphparity.flow.side import Side
from graphparity.rule.align import Pairs
from graphparity.rule.compare import Comparison, compare, has_finding
from graphparity.rule.evidence import (
    changed_settings,
    contrast,
    idle_scheduler,
    moved_numbers,
    reference_doubts,
    weigh_evidence,
)
from graphparity.rule.routes import are_renumbered
from graphparity.rule.step_table import tabulate
from graphparity.rule.tolerance import Measured
from graphparity.workloads.coverage import measure_coverage


def judge(blank: Check, baseline: Baseline, candidate: Side) -> Check:
    """Compare a candidate with the baseline, and return `blank` with the findings and verdict filled in."""
    reference, tolerance, trace = baseline.reference, baseline.tolerance, candidate.trace
    require_same_prompts(reference.workload, candidate.workload)
    comparison = _compare(baseline, candidate)
    check = replace(
        blank,
        dtype=candidate.facts.provenance.get("dtype", blank.dtype)
        if engine_of(candidate.mode)
        else blank.dtype,
        findings=comparison.findings + trace.findings + reference.trace.findings,
        reasons=comparison.doubts,
        notes=trace.notes + (REUSED,) * reference.reused,
        tally=comparison.tally,
        noise=tolerance.noise if isinstance(tolerance, Measured) else None,
        provenance={"graphparity": __version__, **candidate.facts.provenance, **_precisions(baseline)},
        workload=reference.workload,
        workload_digest=reference.workload.digest,
        reused_baseline=reference.reused,
    )
    if (pairs := comparison.pairs) is not None and comparison.ratios is not None:
        check = replace(
            _with_evidence(check, reference, candidate, pairs),
            coverage=replace(
                _coverage(reference, candidate, pairs), unseen=blind_spots(check, reference, candidate)
            ),
            steps=tabulate(reference.trace, trace, pairs, comparison.ratios, reference.prompts),
        )
    check = with_answers(check, baseline, candidate)
    return replace(check, verdict=Verdict.of(check.findings, check.reasons))


def finds_fault(baseline: Baseline) -> Callable[[Trace], bool]:
    """A picklable test of whether a trace has a finding. It ignores evidence and coverage."""
    return partial(has_finding, baseline.reference.workload, baseline.reference.trace, baseline.tolerance)


def blank_check(case: Case, mode: Mode) -> Check:
    """An `unverified` check that only names the case and mode, for `judge` to fill in."""
    alone = replace(case, modes=(mode,)) if mode != case.reference else case
    engine = engine_of(mode)
    dtype = case.dtype if engine is None or engine.follows_dtype else ""
    return Check(
        case.model,
        str(mode),
        dtype,
        Verdict.UNVERIFIED,
        engine=mode.engine,
        case=alone,
        rerun=rerun_command(alone),
    )


def _compare(baseline: Baseline, candidate: Side) -> Comparison:
    reference, trace = baseline.reference, candidate.trace
    against = partial(compare, reference.workload, reference.trace, names=_names(reference, candidate))
    comparison = against(trace, baseline.following(trace))
    explained = all(finding.kind.startswith("route") for finding in comparison.findings)
    if (not explained or comparison.tally.uncompared or not comparison.tally.steps) and are_renumbered(
        baseline.tolerance, trace
    ):
        unread = against(replace(trace, routes=None), baseline.tolerance)
        return comparison if unread.findings else unread
    return comparison


def _with_evidence(check: Check, reference: Side, candidate: Side, pairs: Pairs) -> Check:
    evidence = weigh_evidence(candidate.mode, candidate.trace, pairs.candidate_rows)
    doubts = evidence.doubts + reference_doubts(reference.mode, reference.trace, pairs.reference_rows)
    if candidate.mode.at(Stage.SCHEDULE) and not check.relation:  # a relation has evidence of its own
        doubts += idle_scheduler(candidate.trace, pairs.candidate_rows)
    check = replace(check, reasons=check.reasons + doubts, evidence=evidence.by_part)
    if candidate.waiver is None:
        return check
    engine, features = reference.facts.engine, reference.trace.features
    # An in-process reference lists no features: its paths are its evidence.
    shares_nothing = engine != candidate.facts.engine or (
        engine == registry.IN_PROCESS_ENGINE and not features
    )
    # A golden file's side names no mode, and its numbers come from another day.
    ours, theirs = (
        engine_of(check.case.reference if check.case else reference.mode),
        engine_of(candidate.mode),
    )
    changed = changed_settings(
        ours.compared_settings() if ours and engine == candidate.facts.engine else None,
        theirs.compared_settings() if theirs else None,
    )
    moved = bool(reference.mode.parts) and moved_numbers(
        reference.workload, reference.trace, candidate.trace, pairs
    )
    shown = contrast(
        None if shares_nothing else features, candidate.trace.features, candidate.waiver, changed, moved
    )
    lack = () if check.findings or check.reasons else shown.doubts  # offer a waiver only if it helps
    return replace(check, reasons=check.reasons + lack, notes=check.notes + shown.notes)


def _coverage(reference: Side, candidate: Side, pairs: Pairs) -> Coverage:
    if not candidate.facts.context:  # it ran elsewhere, and nothing shows how it batched
        return Coverage()
    compared = np.bincount(pairs.requests, minlength=len(reference.workload.requests)).tolist()
    paths = [candidate.trace.paths[row] for row in pairs.candidate_rows]
    return measure_coverage(
        reference.workload, compared, candidate.mode.traits, reference.facts, candidate.facts, paths
    )


def _names(reference: Side, candidate: Side) -> tuple[str, str]:
    return (
        ("the reference", "the candidate")
        if reference.name == candidate.name
        else (reference.name, candidate.name)
    )


def _precisions(baseline: Baseline) -> dict[str, Any]:
    """The precision switches of the reference and the oracle, on a device that has any."""
    oracle = tolerance.oracle_provenance if isinstance(tolerance := baseline.tolerance, Measured) else {}
    sides = {"reference_precision": baseline.reference.facts.provenance, "oracle_precision": oracle}
    return {name: side["precision"] for name, side in sides.items() if "precision" in side}
