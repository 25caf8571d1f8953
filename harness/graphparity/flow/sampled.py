"""A sampled check: the candidate draws by its own means, and the oracle then scores what it drew."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from graphparity.base import __version__
from graphparity.base.case import FULL_PRECISION, Case
from graphparity.base.check import Check, Coverage, Finding, Verdict
from graphparity.base.errors import CouldNotRun, Unavailable
from graphparity.base.mode import Mode
from graphparity.base.runner import Facts, RunSpec
from graphparity.base.sampling import DRAW, Draws
from graphparity.base.trace import OracleTrace
from graphparity.base.workload import Workload
from graphparity.flow.baseline import without_chats
from graphparity.flow.judge import blank_check
from graphparity.flow.measuring import run_oracle
from graphparity.flow.side import Side, following, run_side
from graphparity.rule.align import incomplete, malformed
from graphparity.rule.clauses import not_numbers
from graphparity.rule.compare import Comparison
from graphparity.rule.draws import place
from graphparity.rule.evidence import weigh_evidence
from graphparity.rule.sampled import judge_draws
from graphparity.rule.tolerance import MORE_DRAWS, SUSPECT_MARGIN
from graphparity.workers.worker import Progress
from graphparity.workloads.build import Encode
from graphparity.workloads.draws import draw_workload

_OWN_NOISE = 0.01  # of an engine's own list, which a second request may have given
_UNSEEN = ("small errors in the logits, and most shapes (drop --sampling)", "penalties and seeded requests")


def run_sampled(case: Case, mode: Mode, progress: Progress) -> tuple[Check, Facts | None]:
    """The check, and the candidate's facts if it ran."""
    started, blank = time.monotonic(), blank_check(case, mode)

    def attempt(case: Case, times: int) -> tuple[Check, Facts | None]:
        try:
            candidate = run_side(RunSpec(case, mode), partial(_plan, case, mode, times), progress)
            return _judged(blank, case, candidate, progress), candidate.facts
        except CouldNotRun as failure:
            return blank.not_run(failure), None

    check, facts = attempt(case, 1)
    if check.ok and (margin := check.tally.margin) > SUSPECT_MARGIN:
        check, facts = attempt(replace(case, seed=case.seed ^ 2**30), MORE_DRAWS)
        again = f"a first run came to {margin:.0%} of a limit, so this one has {MORE_DRAWS} times the draws"
        check = replace(check, notes=(*check.notes, again))
    return replace(check, seconds=round(time.monotonic() - started, 2)), facts


def _plan(case: Case, mode: Mode, times: int, facts: Facts, encode: Encode) -> tuple[Workload, None]:
    if not (case.sampling and facts.samples):
        raise Unavailable(f"{mode.short_name} cannot be asked to sample; its runner must set Facts.samples")
    return draw_workload(without_chats(case), case.sampling, mode.traits, facts, encode, times), None


def _judged(check: Check, case: Case, candidate: Side, progress: Progress) -> Check:
    workload, trace, facts = candidate.workload, candidate.trace, candidate.facts
    if problem := malformed(trace):
        raise CouldNotRun(f"the candidate's trace is unusable: {problem}")
    if broken := _broken(candidate):
        comparison, source = Comparison((broken,)), []
    else:
        draws, by = _by_oracle(case, candidate, progress) if not facts.variants else _by_own_list(candidate)
        coarse = bool(facts.variants) or (facts.precision or case.dtype) != FULL_PRECISION
        comparison = judge_draws(workload, trace, draws, case.seed, coarse)
        source = [f"its draws were judged by {by}"]
    evidence = weigh_evidence(candidate.mode, trace, np.arange(len(trace.tokens)))
    findings, reasons = comparison.findings + trace.findings, comparison.doubts + evidence.doubts
    used = [name for name, value in trace.features.items() if value is True]
    return replace(
        check,
        verdict=Verdict.of(findings, reasons),
        dtype=facts.provenance.get("dtype", check.dtype),
        findings=findings,
        reasons=reasons,
        notes=(*source, *[f"it used: {', '.join(used)}"] * bool(used), *trace.notes),
        tally=comparison.tally,
        evidence=evidence.by_part,
        coverage=Coverage(unseen=_UNSEEN),
        provenance={"graphparity": __version__, **facts.provenance},
        workload_digest=workload.digest,
    )


def _broken(candidate: Side) -> Finding | None:
    trace = candidate.trace
    if problem := incomplete(candidate.workload, trace):
        return Finding("length", f"the candidate did not answer as it was asked: {problem}")
    wrong = (trace.tokens < 0) | (trace.tokens >= candidate.facts.vocabulary)
    if (wrong := wrong if trace.tokens_only else wrong | not_numbers(trace)).any():
        return Finding("non-finite", f"at {wrong.sum()} steps it gives NaN, or a token that cannot be")
    return None


def _by_oracle(case: Case, candidate: Side, progress: Progress) -> tuple[Draws, str]:
    oracle = run_oracle(replace(case, modes=(candidate.mode,)), candidate, progress, following(candidate))
    assert isinstance(oracle.trace, OracleTrace) and oracle.trace.draws is not None
    return oracle.trace.draws, "the oracle"


def _by_own_list(candidate: Side) -> tuple[Draws, str]:
    """Where no oracle has its weights, its sampler can still be held to its own logits."""
    trace, requests = candidate.trace, candidate.workload.requests
    if trace.tokens_only or candidate.facts.tempers_logprobs:
        raise CouldNotRun(
            "no oracle has this engine's weights, and it lists no raw log-probabilities while it samples; "
            "launch it on MODEL's own unquantized weights"
        )
    draws, settings = np.zeros(len(trace.tokens), DRAW), [each.sampling for each in requests]
    for sampling in filter(None, set(settings)):
        rows = np.repeat([each == sampling for each in settings], np.diff(trace.offsets))
        noise = np.full(rows.sum(), _OWN_NOISE)
        draws[rows] = place(
            trace.top_logprobs[rows], trace.tokens[rows], sampling, noise, trace.top_ids[rows]
        )
    return draws, f"its own top {trace.top_ids.shape[1]} log-probabilities, since no oracle has its weights"
