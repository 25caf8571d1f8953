"""Judges where the reference left its golden answers. It may do so at a tie."""

from collections.abc import Sequence

import numpy as np

from graphparity.base.judgement import Judgement, Tally
from graphparity.base.workload import Request
from graphparity.case import Case
from graphparity.judges.run import Fork, Side, WrongTurn
from graphparity.stats.limit import gap
from graphparity.stats.noise import Measured, Tolerance, probe_values, step_limits
from graphparity.trace import Trace


def judge_answers(
    case: Case, reference: Side, tolerance: Tolerance, turns: Sequence[WrongTurn]
) -> tuple[Judgement, dict[WrongTurn, Request]]:
    """The judgement so far, and for each answer that goes on past a tie, the request that would finish it."""
    findings, ties, unfinished = [], [], {}
    for turn in turns:
        steps = reference.workload.requests[turn.request].steps
        first_row, whole = int(reference.trace.offsets[turn.request]), len(turn.answer)
        usable = (
            [] if case.exact_answers else [f for f in turn.forks if f.spelt == whole or f.step + 1 < steps]
        )
        fork = next((f for f in usable if _may_take(f, reference.trace, tolerance, first_row + f.step)), None)
        if fork is None:
            findings += [turn.finding] if turn.finding else []
            continue
        # A flip from a golden file's own token is one that the comparison counts.
        if fork.tokens[-1] not in (fork.chosen, reference.trace.tokens[first_row + fork.step]):
            ties.append(len(fork.tokens) - 1)
        if fork.spelt < whole:
            unfinished[turn] = Request(turn.prompt + fork.tokens, steps - fork.step - 1)
    return Judgement(tuple(findings), tally=Tally(ties=len(ties), prefill_ties=ties.count(0))), unfinished


def _may_take(fork: Fork, trace: Trace, tolerance: Tolerance, row: int) -> bool:
    """Whether its token is the reference's own choice, or is allowed as any other flip would be."""
    if (wanted := fork.tokens[-1]) == fork.chosen:
        return True
    if isinstance(tolerance, Measured):
        anchor, strict = tolerance.anchor, tolerance.strict_prefill
        # Asked for all rows, since limits widen when there are few.
        limit = step_limits(tolerance, np.arange(len(trace.tokens)))["largest"].each[row]
    else:
        anchor, strict, limit = trace, True, tolerance.decode_atol
    values, known = probe_values(anchor, np.array([row]), trace.top_ids[[row]])
    pair = values[known & np.isin(trace.top_ids[[row]], (wanted, fork.chosen))]
    if len(pair) != 2 or (strict and len(fork.tokens) == 1):
        return False
    return bool(np.abs(gap(pair[0], pair[1])) <= limit)
