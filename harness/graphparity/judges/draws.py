"""The rule for sampled decoding: each token becomes a uniform number, and those must be uniform and apart.

Every test is a sum of terms whose mean is zero for a right sampler, whatever came before. Bennett's
inequality for such sums gives limits that hold at any number of draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from textwrap import shorten

import numpy as np

from graphparity.base.judgement import Code, Finding, Judgement, Tally, doubting
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.sampling import EXTRAS, Draws, Sampling
from graphparity.base.workload import Workload
from graphparity.judges.clauses import not_numbers
from graphparity.judges.pairs import incomplete, with_place
from graphparity.judges.run import Run, Side
from graphparity.stats import constants
from graphparity.trace import Bools, Floats, Ints, Trace

_EDGES = (0.01, *(eighth / 8 for eighth in range(1, 8)), 0.99, 0.999)
_RATES = 1.5 ** np.arange(-22, 4)  # the limit is the best of these bounds, each with a share of the risk
_MOST_FINDINGS = 8
_BY_DRAFT = (
    "tokens that the draft favours come too {}",
    "after a rejection, tokens that the draft came near to proposing come too {}",
)


@dataclass(frozen=True, eq=False)
class _Test:
    kind: str
    what: str  # a sentence, with {} for "often" or "seldom"
    where: str
    rows: Ints
    terms: Floats
    variances: Floats
    bound: float = 1.0  # on any term's size


@dataclass(frozen=True, eq=False)
class _Seats:
    """Each draw's place in the workload."""

    batch: Ints
    row: Ints
    step: Ints
    setting: Ints  # an index into `settings`
    context: Ints  # the same for draws after the same tokens, which share their rounding
    settings: list[Sampling | None]

    @staticmethod
    def of(workload: Workload, trace: Trace) -> "_Seats":
        seats, contexts = [], dict[object, int]()
        each = [r.sampling and replace(r.sampling, seed=None) for r in workload.requests]
        settings = list(dict.fromkeys(each))
        for index, (numbers, batch) in enumerate(workload.numbered()):
            for row, (number, request) in enumerate(zip(numbers, batch.requests, strict=True)):
                context = contexts.setdefault(request.prompt, len(contexts))
                setting = settings.index(each[number])
                for step, token in enumerate(trace.tokens[trace.span(number)].tolist()):
                    seats.append((index, row, step, setting, context))
                    context = contexts.setdefault((context, token), len(contexts))
        batch_of, row_of, step_of, setting_of, context_of = np.array(seats).T
        return _Seats(batch_of, row_of, step_of, setting_of, context_of, settings)

    def pairs(self, batches: int, rows: int, steps: int) -> tuple[Ints, Ints]:
        """The draws that have another so far on, and those others."""
        places = np.array([self.batch, self.row, self.step])
        apart = np.array([batches, rows, steps])
        table = np.full(places.max(axis=1) + apart + 1, -1)
        table[tuple(places)] = np.arange(len(self.step))
        others = table[tuple(places + apart[:, None])]
        return np.flatnonzero(others >= 0), others[others >= 0]


def broken_draws(candidate: Side) -> Finding | None:
    """A fault that leaves no draws to place."""
    trace = candidate.trace
    if problem := incomplete(candidate.workload, trace):
        return Finding("length", f"the candidate did not answer as it was asked: {problem}")
    wrong = (trace.tokens < 0) | (trace.tokens >= candidate.facts.vocabulary)
    if (wrong := wrong if trace.tokens_only else wrong | not_numbers(trace)).any():
        return Finding("non-finite", f"at {wrong.sum()} steps it gives NaN, or a token that cannot be")
    return None


def judge_draws(run: Run) -> Judgement:
    assert run.case
    side, facts = run.candidate, run.candidate.facts
    if run.draws is None:
        return Judgement(tuple(filter(None, [broken_draws(side)])))
    by_list = f"its own top {side.trace.top_ids.shape[1]} log-probabilities, since no oracle has its weights"
    coarse = (
        bool(facts.variants or facts.plain_rounding) or (facts.precision or run.case.dtype) != FULL_PRECISION
    )
    unseen = ["small errors in the logits, and most shapes (drop --sampling)"]
    if untried := [name for name in EXTRAS if name not in side.workload.needs]:
        unseen.append(f"requests with {' or '.join(untried)}")
    return weigh_draws(side.workload, side.trace, run.draws, run.case.seed, coarse) + Judgement(
        notes=(f"its draws were judged by {by_list if facts.variants else 'the oracle'}",),
        unseen=doubting(Code.UNSEEN, *unseen),
    )


def weigh_draws(workload: Workload, trace: Trace, draws: Draws, seed: int, coarse: bool) -> Judgement:
    """`coarse` says that some steps may be far noisier than they were measured to be."""
    seats, counts = _Seats.of(workload, trace), np.diff(trace.offsets)
    # Seeded requests repeat each other, so they say nothing of independent draws.
    is_seeded = [bool(r.sampling and r.sampling.seed is not None) for r in workload.requests]
    draws = draws.copy()
    draws["placed"] = placed = draws["placed"] & ~np.repeat(is_seeded, counts)
    dither = np.random.default_rng(seed).random((2, len(draws)))
    points = {
        "likelihood": draws["likelier"] + dither[0] * draws["tied"],
        "token id": draws["earlier"] + dither[1] * draws["own"],
    }
    temperature = _by_temperature(draws, placed, "over all draws")
    others = [*_marginal(draws, points, seats), *_dependence(placed, points, seats)]
    rest = 1 - constants.TEMPERATURE_RISK - constants.SEED_RISK
    risks = [constants.TEMPERATURE_RISK, *[rest / len(others)] * len(others)]
    tests = [temperature, *others]
    limits = [
        _limit(test, risk * constants.RUN_RISK) + _rounding(test, draws["noise"], seats.context)
        for test, risk in zip(tests, risks, strict=True)
    ]
    found = sorted(map(_finding, tests, limits), key=lambda each: -_share(each))
    worst_of_kind = {each.kind: each for each in reversed(found) if _share(each) > 1}
    outside = _outside(workload, trace, draws, coarse)
    findings = (*outside[:1], *sorted(worst_of_kind.values(), key=lambda each: -_share(each)), *outside[1:])
    information = float(temperature.variances.sum())
    least = (limits[0] + constants.NINE_IN_TEN * information**0.5) / max(information, 1e-9)
    tally = Tally(
        requests=trace.request_count,
        steps=len(draws),
        differing=int((draws["beyond"] > 0).sum()) if outside else 0,
        margin=max(_share(found[0]), np.inf if outside else 0.0),
        draws=int(placed.sum()),
        smallest_temperature=least,
    )
    few = f"only {tally.draws} draws had a choice of tokens, too few to show a fault; raise the temperature"
    is_blind, steered = least > constants.BLIND_TEMPERATURE, int(draws["steered"].sum())
    if not any(each and each.temperature for each in seats.settings):
        tally = replace(tally, smallest_temperature=None)
        is_blind = not steered
        few = "no penalty or bias changed a token, so none was tested; make them larger"
    notes = (f"a penalty or a bias changed the best token at {steered} steps",) * bool(steered)
    return Judgement(
        findings, doubting(Code.TOO_LITTLE, few) * (is_blind and not findings), notes, tally=tally
    )


def _by_temperature(draws: Draws, among: Bools, where: str) -> _Test:
    rows, what = np.flatnonzero(among), "likely tokens come too {}"
    terms, variances = draws["score"][rows], draws["score_variance"][rows]
    return _Test("sampling-temperature", what, where, rows, terms, variances, constants.SCORE_RANGE)


def _marginal(draws: Draws, points: dict[str, Floats], seats: _Seats) -> Iterator[_Test]:
    placed = draws["placed"]
    groups = {
        "over all draws": placed,
        **{
            f"in the rows with {each}": placed & (seats.setting == at)
            for at, each in enumerate(seats.settings)
        },
        "at prefill": placed & (seats.step == 0),
    }
    for index, (where, among) in enumerate(groups.items()):
        rows = np.flatnonzero(among)
        events: dict[tuple[str, str], tuple[Bools, Floats]] = {
            ("sampling-likeliest", "the likeliest token comes too {}"): (
                draws["likelier"] == 0,
                draws["first"],
            ),
            ("sampling-cut", "the last token before the cut comes too {}"): (draws["is_last"], draws["last"]),
        }
        for order, point in points.items():
            for edge in _EDGES:
                what = f"sorted by {order}, the first {100 * edge:g}% of the probability comes too {{}}"
                events["sampling-uniformity", what] = point < edge, np.full(len(draws), edge)
        for (kind, what), (happened, chance) in events.items():
            chance = chance[rows].clip(0, 1)
            yield _Test(kind, what, where, rows, happened[rows] - chance, chance * (1 - chance))
        yield from [_by_temperature(draws, among, where)] * (index > 0)
        for column, what in enumerate(_BY_DRAFT if draws["by_draft_variance"].any() else ()):
            terms, variances = (draws[name][rows, column] for name in ("by_draft", "by_draft_variance"))
            yield _Test("sampling-draft", what, where, rows, terms, variances)
    for row in range(seats.row.max() + 1):
        yield _by_temperature(draws, placed & (seats.row == row), f"in row {row} of its batches")


def _dependence(placed: Bools, points: dict[str, Floats], seats: _Seats) -> Iterator[_Test]:
    neighbours = {
        "from one step to the next": (0, 0, 1),
        "two steps apart": (0, 0, 2),
        "from one row to the next": (0, 1, 0),
        "from one batch to the next": (1, 0, 0),
    }
    for where, apart in neighbours.items():
        first, second = seats.pairs(*apart)
        both = placed[first] & placed[second]
        for point in points.values():
            terms = (2 * point[first[both]] - 1) * (2 * point[second[both]] - 1)
            what = "draws fall alike too {}, as if they shared their random numbers"
            yield _Test("sampling-dependence", what, where, second[both], terms, np.full(len(terms), 1 / 9))


def _limit(test: _Test, risk: float) -> float:
    """A right sampler's sum is this far from zero with a probability of at most `risk`."""
    spread = (np.expm1(_RATES) - _RATES) * test.variances.sum() / test.bound**2
    return float(((np.log(2 * len(_RATES) / risk) + spread) / _RATES).min() * test.bound)


def _rounding(test: _Test, noise: Floats, contexts: Ints) -> float:
    """How far rounding may move the sum. It moves a term by at most its noise times its deviation."""
    moves = noise[test.rows] * np.sqrt(test.variances)
    scatter = np.sqrt(np.square(np.bincount(contexts[test.rows], moves)).sum())
    return float(constants.DRAW_SCATTER * scatter + constants.DRAW_BIAS * moves.sum())


def _finding(test: _Test, limit: float) -> Finding:
    total, count = float(test.terms.sum()), max(len(test.rows), 1)
    message = test.what.format("often" if total > 0 else "seldom")
    if test.kind == "sampling-temperature":
        off = total / max(float(test.variances.sum()), 1e-9)
        way = "low" if off > 0 else "high"
        message += f", as if the temperature were {abs(off):.1%} too {way}" * (abs(off) < 0.3)
    place = f"{test.where} ({len(test.rows)} draws)"
    return Finding(test.kind, message, place=place, error=abs(total) / count, limit=limit / count)


def _share(finding: Finding) -> float:
    return (finding.error or 0.0) / (finding.limit or 1.0)


def _outside(workload: Workload, trace: Trace, draws: Draws, coarse: bool) -> list[Finding]:
    rows = np.flatnonzero(draws["beyond"] > 0)
    if len(rows) <= (constants.CHAOTIC_DRAWS * len(draws) if coarse else 0):
        return []
    findings = []
    for row in rows[np.argsort(-draws["beyond"][rows])][:_MOST_FINDINGS].tolist():
        request = int(np.searchsorted(trace.offsets, row, side="right")) - 1
        sampling, beyond = workload.requests[request].sampling, draws["beyond"][row]
        message = (
            f"it drew token {trace.tokens[row]}, which lies {beyond:.3g} past any near tie at the cut of "
        )
        if sampling and not sampling.temperature:
            message = f"it chose token {trace.tokens[row]}, which lies {beyond:.3g} behind the best under "
        message += shorten(str(sampling), 120)
        finding = Finding("sampling-outside", message, request, row - int(trace.offsets[request]))
        findings.append(with_place(finding, workload, trace))
    return findings
