"""Judges departures from golden answers. At a tie the reference is fed the answer's token, and runs on."""

from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.case import Case
from graphparity.base.check import Check, Finding
from graphparity.base.errors import CouldNotRun
from graphparity.base.rule_number import FIRST_RULE
from graphparity.base.workload import Request
from graphparity.flow.answers import Departure, Fork, answer_place
from graphparity.flow.baseline import Baseline, LiveBaseline, exactly
from graphparity.flow.side import Side
from graphparity.rule.noise import gap, limits, probe_values
from graphparity.rule.tolerance import Measured
from graphparity.workers.worker import silent
from graphparity.workloads.build import in_batches


@dataclass(frozen=True)
class _Answers:
    findings: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()
    ties: tuple[int, ...] = ()  # the place of each in its answer


def with_answers(check: Check, baseline: Baseline, candidate: Side) -> Check:
    """The check with the reference's answers judged. Against a golden file, the candidate may be that."""
    departures = candidate.departures or baseline.reference.departures
    if not departures or check.case is None:
        return check
    if baseline.reference.rule == FIRST_RULE:
        answers = _Answers(tuple(each.finding for each in departures if each.finding))
    else:
        answers = _judge(check.case, baseline, departures)
    tally = replace(
        check.tally,
        ties=check.tally.ties + len(answers.ties),
        prefill_ties=check.tally.prefill_ties + answers.ties.count(0),
    )
    return replace(
        check, findings=check.findings + answers.findings, reasons=check.reasons + answers.doubts, tally=tally
    )


def _judge(case: Case, baseline: Baseline, departures: tuple[Departure, ...]) -> _Answers:
    reference, findings, ties = baseline.reference, [], []
    unfinished: dict[Departure, Request] = {}
    for departure in departures:
        steps = reference.workload.requests[departure.request].steps
        first_row, whole = int(reference.trace.offsets[departure.request]), len(departure.answer)
        usable = (fork for fork in departure.forks if fork.spelt == whole or fork.step + 1 < steps)
        fork = next((fork for fork in usable if _may_take(fork, baseline, first_row + fork.step)), None)
        if fork is None:
            findings += [departure.finding] if departure.finding else []
            continue
        # A flip from a golden file's own token is one that the comparison counts.
        if fork.tokens[-1] not in (fork.chosen, reference.trace.tokens[first_row + fork.step]):
            ties.append(len(fork.tokens) - 1)
        if fork.spelt < whole:
            unfinished[departure] = Request(departure.prompt + fork.tokens, steps - fork.step - 1)
    rest = _run_on(case, unfinished) if unfinished else _Answers()
    in_order = sorted([*findings, *rest.findings], key=lambda finding: finding.request or 0)
    return _Answers(tuple(in_order), rest.doubts, (*ties, *rest.ties))


def _may_take(fork: Fork, baseline: Baseline, row: int) -> bool:
    """Whether its token is the reference's own choice, or is allowed as any other flip would be."""
    if (wanted := fork.tokens[-1]) == fork.chosen:
        return True
    trace, tolerance = baseline.reference.trace, baseline.tolerance
    if isinstance(tolerance, Measured):
        anchor, strict = tolerance.anchor, tolerance.strict_prefill
        # Asked for all rows, since limits widen when there are few.
        limit = limits(tolerance, np.arange(len(trace.tokens)))["largest"].each[row]
    else:
        anchor, strict, limit = trace, True, tolerance.decode_atol
    values, known = probe_values(anchor, np.array([row]), trace.top_ids[[row]])
    pair = values[known & np.isin(trace.top_ids[[row]], (wanted, fork.chosen))]
    if len(pair) != 2 or (strict and len(fork.tokens) == 1):
        return False
    return bool(np.abs(gap(pair[0], pair[1])) <= limit)


def _run_on(case: Case, unfinished: dict[Departure, Request]) -> _Answers:
    """Judge the rest of these answers. Their tokens go in the prompts, which any engine can be given."""
    case = replace(
        case,
        prompts=tuple(departure.prompt for departure in unfinished),
        golden_answers=tuple(departure.answer for departure in unfinished),
    )
    baseline = LiveBaseline(case, exactly(in_batches(list(unfinished.values()), case)), silent)
    try:
        answers = _judge(case, baseline, baseline.reference.departures)
    except CouldNotRun as failure:
        return _Answers(doubts=(f"a golden answer could not be followed past a tie: {failure.reason}",))
    numbers = [departure.request for departure in unfinished]
    findings = []
    for finding in answers.findings:
        number = numbers[finding.request or 0]
        findings.append(replace(finding, request=number, place=answer_place(number, finding.step)))
    return replace(answers, findings=tuple(findings))
