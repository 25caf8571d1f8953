"""The clauses of the rule. Each measures every compared step at once, and can put any one in words."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from graphparity.base.trace import Bools, Floats, Ints, Trace
from graphparity.rule.align import Pairs
from graphparity.rule.noise import STATISTICS, Limit, allowance, gap, look_up, probe_errors, probe_values
from graphparity.rule.tolerance import MASS_ROUNDING, Measured


@dataclass(frozen=True, eq=False)
class Clause:
    kind: str
    broken: Bools  # [compared steps]
    describe: Callable[[int], str]
    error: Floats | None = None
    limit: Floats | None = None


@dataclass(frozen=True, eq=False)
class Compared:
    """One trace, seen at the compared steps."""

    name: str
    trace: Trace
    rows: Ints
    probed: bool = False  # its probes, if it has any, are the other side's top tokens

    @property
    def tokens(self) -> Ints:
        return self.trace.tokens[self.rows]

    @property
    def values(self) -> Floats:
        return self.trace.token_logprobs[self.rows]

    def quote(self, token: int) -> str:
        text = self.trace.texts.get(int(token))
        return f"token {token}" if text is None else json.dumps(text, ensure_ascii=False)

    def choice(self, at: int) -> str:
        row = self.rows[at]
        value = "" if self.trace.tokens_only else f" at {self.trace.token_logprobs[row]:.6g}"
        return self.quote(self.trace.tokens[row]) + value


def not_numbers(trace: Trace) -> Bools:
    """Steps with a NaN, an impossible value, or an emitted token that has no probability."""
    broken = ~np.isfinite(trace.token_logprobs)
    for column in (trace.top_logprobs, trace.probe_logprobs):
        if column is not None:
            broken |= (np.isnan(column) | np.isposinf(column)).any(axis=1)
    if trace.vocab_mean is not None:
        broken |= ~np.isfinite(trace.vocab_mean)
    return np.asarray(broken)


def not_greedy(trace: Trace) -> Bools:
    """Steps whose emitted token does not hold its own side's highest log-probability."""
    best = trace.top_logprobs.max(axis=1)
    listed, _ = look_up(trace, np.arange(len(best)), trace.tokens)
    return np.asarray((trace.token_logprobs < best) | (listed < best))


def shape(reference: Compared, candidate: Compared) -> Iterator[Clause]:
    yield Clause(
        "non-finite",
        not_numbers(candidate.trace)[candidate.rows],
        lambda at: f"{reference.name} chose {reference.choice(at)}; {candidate.name} gives NaN or infinity",
    )
    if reference.trace.vocab_nonfinite is not None and candidate.trace.vocab_nonfinite is not None:
        expected = reference.trace.vocab_nonfinite[reference.rows]
        actual = candidate.trace.vocab_nonfinite[candidate.rows]
        yield Clause(
            "non-finite",
            expected != actual,
            lambda at: f"{reference.name} rules out {expected[at]} tokens; {candidate.name}, {actual[at]}",
        )
    top = candidate.trace.top_ids[candidate.rows, 0]
    yield Clause(
        "emitted-token",
        not_greedy(candidate.trace)[candidate.rows],
        lambda at: (
            f"{candidate.name} emitted {candidate.choice(at)}, though its own best is "
            f"{candidate.quote(top[at])} at {candidate.trace.top_logprobs[candidate.rows[at], 0]:.6g}"
        ),
    )


def same_bits(reference: Compared, candidate: Compared) -> Clause:
    """The top tokens' values depend on every logit, through the softmax's sum."""
    probes, ours = reference.trace.top_ids[reference.rows], reference.trace.top_logprobs[reference.rows]
    theirs, _ = probe_values(candidate.trace, candidate.rows, probes)
    apart = np.abs(probe_errors(reference.trace, reference.rows, candidate.trace, candidate.rows, probes)[0])

    def describe(at: int) -> str:
        worst = apart[at].argmax()
        return (
            f"{reference.name} gives {reference.quote(probes[at, worst])} a log-probability of "
            f"{ours[at, worst]:.10g}; {candidate.name} gives it {theirs[at, worst]:.10g}"
        )

    return Clause("bits", apart.max(axis=1) > 0, describe, apart.max(axis=1), np.zeros(len(apart)))


def oracle_gap(measured: Measured, reference: Compared, candidate: Compared) -> tuple[Floats, Bools]:
    """How far apart the oracle puts the two sides' tokens, and whether it was asked about both."""
    probes = reference.trace.top_ids[reference.rows]
    truth, _ = probe_values(measured.anchor, reference.rows, probes)
    ours, theirs = (probes == side.tokens[:, None] for side in (reference, candidate))
    every = np.arange(len(probes))
    apart = np.abs(gap(truth[every, ours.argmax(axis=1)], truth[every, theirs.argmax(axis=1)]))
    apart = np.maximum(apart - 2 * allowance(measured.anchor, reference.rows), 0.0)
    return apart, np.asarray(ours.any(axis=1) & theirs.any(axis=1))


def same_token(kind: str, broken: Bools, reference: Compared, candidate: Compared) -> Clause:
    return Clause(
        kind,
        broken,
        lambda at: (
            f"{reference.name} chose {reference.choice(at)}; {candidate.name} chose {candidate.choice(at)}"
        ),
    )


def value_given(chooser: Compared, other: Compared) -> tuple[Floats, Bools]:
    """The other side's log-probability for the chooser's token, or else its bound; and which it is."""
    found, present = look_up(other.trace, other.rows, chooser.tokens)
    # A token that is not listed has at most the probability that the listed ones leave.
    listed = np.exp(np.minimum(other.trace.top_logprobs[other.rows], 0.0)).sum(axis=1)
    found = np.where(present, found, np.minimum(found, np.log(np.maximum(1 - listed, 0.0) + MASS_ROUNDING)))
    if other.probed and other.trace.probe_logprobs is not None:
        asked = chooser.trace.top_ids[chooser.rows] == chooser.tokens[:, None]
        answers = other.trace.probe_logprobs[other.rows, asked.argmax(axis=1)]
        found, present = np.where(asked.any(axis=1) & ~present, answers, found), present | asked.any(axis=1)
    same = chooser.tokens == other.tokens
    return np.where(same, other.values, found), present | same


def cross_lookup(chooser: Compared, other: Compared, pairs: Pairs, limit: Floats) -> Iterator[Clause]:
    """Clauses that bound the gap between one side's log-probability for its token and the other's."""
    same = chooser.tokens == other.tokens
    found, present = value_given(chooser, other)
    difference = gap(chooser.values, found)
    error = np.where(present, np.abs(difference), np.maximum(difference, 0.0))

    def describe(at: int) -> str:
        given = f"{found[at]:.6g}" if present[at] else f"at most {found[at]:.6g} (outside its top K)"
        instead = "" if same[at] else f" and chose {other.quote(other.tokens[at])}"
        return f"{chooser.name} chose {chooser.choice(at)}; {other.name} gives it {given}{instead}"

    yield Clause("prefill-logprob", pairs.prefill & (error > limit), describe, error, limit)
    yield Clause("decode-logprob", ~pairs.prefill & (error > limit), describe, error, limit)


def distribution(name: str, distance: Floats, limit: Limit, candidate: Compared) -> Clause:
    return Clause(
        "vocabulary" if name == "vocabulary" else "distribution",
        distance > limit.each,
        lambda at: f"{candidate.name} chose {candidate.choice(at)}, but {STATISTICS[name]} is off",
        distance,
        limit.each,
    )
