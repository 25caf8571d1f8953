"""Judges the log-probabilities of rollouts. Each limit is a multiple of what rounding gives there."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphparity.base.judgement import Code, Finding, Fit, Judgement, Tally, doubting
from graphparity.base.sampling import Sampling
from graphparity.stats import constants
from graphparity.stats.constants import OLD_PREFIX, OLD_WEIGHTS
from graphparity.stats.fit import Fitted, diagnosis, fit, known_from
from graphparity.stats.reading import RAW, Reading
from graphparity.stats.sums import Gap, Group, Repeats, Sums
from graphparity.trace import Bools, Floats
from graphparity.workloads.rollouts import SIDES, Rollout

_UNSEEN = doubting(Code.UNSEEN, "whether the tokens were drawn from these probabilities (check --sampling)")
_FIGURES = {
    "mean_absolute_difference": "mean absolute difference",
    "k3_kl": "k3 KL",
    "mean_probability_ratio": "mean probability ratio",
}


def weigh_sums(sums: Sums, precision: str) -> tuple[list[Finding], float]:
    """The findings, and the largest figure over its limit."""
    if not sums.whole.count:
        return list(_not_numbers(sums)), float("inf")
    tests = list(_tests(sums, constants.PRECISIONS[precision].rms_multiple))
    shares = [(each.error or 0.0) / (each.limit or 1.0) for each in tests]
    over = [each for each, share in zip(tests, shares, strict=True) if share > 1]
    fits = list(_fits(sums, precision))
    margin = max([*shares, *(each.excess / each.limit for each in fits)])
    return [*_not_numbers(sums), *diagnosis(fits, alone=not over), *over], margin


def _not_numbers(sums: Sums) -> Iterator[Finding]:
    count, line = sums.not_numbers
    if count:
        yield Finding(
            "non-finite", f"{count} of its values are NaN or infinite", place=f"first in line {line}"
        )


def _tests(sums: Sums, multiple: float) -> Iterator[Finding]:
    def pooled(kind: str, place: str, group: Group) -> Finding:
        message = f"over {group.count} tokens, its mean distance from the oracle is more than rounding's"
        error, limit = group.error / group.count, multiple * sums.usual(group) / group.count
        return Finding(kind, message, place=place, error=error, limit=limit)

    yield pooled("drift", "over all tokens", sums.whole)
    for kind, words, groups in (
        ("position-drift", "at positions", sums.by_position),
        ("length-drift", "in requests of length", sums.by_length),
    ):
        power = max(groups, key=lambda power: groups[power].error / sums.usual(groups[power]))
        yield pooled(kind, f"{words} {span_under(power)}", groups[power])
    yield pooled("request-drift", f"line {sums.worst_request[1]}", sums.worst_request[2])
    error, line, position = sums.worst_token
    mean = sums.whole.rounding / sums.whole.count
    limit = max(constants.TOKEN_WORST_MULTIPLE * sums.worst_rounding, constants.TOKEN_MEAN_MULTIPLE * mean)
    place = f"line {line}, position {position}"
    yield Finding("logprob", "this token is furthest from the oracle", place=place, error=error, limit=limit)


def _fits(sums: Sums, precision: str) -> Iterator[Fitted]:
    for name, along in sums.fits.items():
        if along.weight:
            scatter = known_from(
                along.requests, (max(along.by_token, along.by_request) / along.weight) ** 0.5
            )
            yield fit(name, along.weight, along.product, along.squares, Fit(0.0, 0.0, scatter), precision)


def _staleness(sums: Sums, precision: str) -> Judgement:
    """What a side with no finding shows of the previous weights."""
    if OLD_WEIGHTS not in sums.fits:
        return Judgement(unseen=doubting(Code.UNSEEN, "weights that are one small update old (--previous)"))
    told = {each.name: each for each in _fits(sums, precision) if each.limit < constants.TELLING_STALE_FIT}
    if OLD_WEIGHTS not in told:
        reason = (
            "rounding hides the difference from the previous weights; give more rollouts, or older weights"
        )
        return Judgement(doubts=doubting(Code.TOO_LITTLE, reason))
    notes = tuple(
        f"its error fits {name} by {told[name].size:.2f}, where 1 is wholly so (limit {told[name].limit:.2f})"
        for name in (OLD_WEIGHTS, OLD_PREFIX)
        if name in told
    )
    return Judgement(notes=notes, unseen=doubting(Code.UNSEEN, *{OLD_PREFIX} - told.keys()))


def span_under(power: int) -> str:
    return f"{power // 2 * (power > 32)} to {power - 1}"


def shifted(values: Floats, shift: int) -> Floats:
    """Each value at its own token's place. One end is then NaN."""
    padded = np.pad(values, 1, constant_values=np.nan)
    return padded[1 - shift : len(padded) - 1 - shift]


class Ledger:
    def __init__(self, readings: dict[str, Reading], declared: Sampling | None, precision: str) -> None:
        self._readings, self._declared, self._precision = readings, declared, precision
        self.settings = list(dict.fromkeys(reading.sampling for reading in readings.values()))
        self._sums = {side: Sums() for side in readings}
        self._between, self._between_reruns = Gap(), Gap()
        self._repeats = Repeats()

    def add(self, chunk: Sequence[Rollout], rounded: Floats, exact: dict[str, Floats]) -> None:
        end = 0
        for rollout in chunk:
            span = slice(end, end := end + len(rollout.scored))
            new = self._repeats.first_seen(rollout.tokens)[rollout.first :]
            own = {name: each[:, span] for name, each in exact.items()}
            for side in self._readings:
                self._add(rollout, side, new, rounded[:, :, span], own)
            if len(rollout.values) > 1:
                with np.errstate(invalid="ignore"):
                    apart = (rollout.values["trainer"] - rollout.values["sampler"])[rollout.scored]
                self._between.add(apart[np.isfinite(apart)])
                self._between_reruns.add(np.diff(rounded[0, :, span].mean(axis=2), axis=0)[0, rollout.scored])

    def _add(
        self, rollout: Rollout, side: str, new: Bools, rounded: Floats, exact: dict[str, Floats]
    ) -> None:
        reading = self._readings[side]
        at = self.settings.index(reading.sampling)
        kept = rollout.scored & (shifted(rollout.scored.astype(float), reading.shift) == 1)
        least, most = exact[""][at, kept].T
        values, reruns = shifted(rollout.values[side], reading.shift)[kept], rounded[at][:, kept].mean(axis=2)
        truth = (least + most) / 2
        # A trainer may store its values in the model's dtype, which rounds them by about this much.
        stored = (
            np.abs(truth)
            * 2.0 ** -(constants.PRECISIONS[self._precision].fraction_bits + constants.STORED_BITS)
            + constants.LEAST_LOGPROB_ERROR
        )
        with np.errstate(invalid="ignore"):
            self._sums[side].add(
                rollout.line,
                rollout.first + np.flatnonzero(kept),
                new[kept],
                values - values.clip(least, most),
                np.nan_to_num(reruns - reruns.clip(least, most), posinf=0, neginf=0),
                truth,
                np.nan_to_num(stored, posinf=0),
                {name: each[at, kept].mean(axis=1) - truth for name, each in exact.items() if name},
            )

    def judgements(self) -> dict[str, Judgement]:
        """By side. The last one also says how the two stand to each other."""
        judged = {side: self._judge(side) for side in SIDES if side in self._sums}
        if len(judged) > 1:
            off, between = [f"the {side}" for side in judged if judged[side].findings], self._between
            notes = [f"against the sampler: {_beside(between, self._between_reruns)}"] * bool(between.count)
            notes += [f"{' and '.join(off)} {'is' if len(off) == 1 else 'are both'} wrong"] * bool(off)
            figures = {"against_the_sampler": _figures(between, self._between_reruns)}
            judged[SIDES[1]] += Judgement(notes=tuple(notes), figures=figures)
        return judged

    def _judge(self, side: str) -> Judgement:
        sums, reading = self._sums[side], self._readings[side]
        findings, margin = weigh_sums(sums, self._precision)
        findings = [*self._misread(side), *findings]
        few = f"only {sums.whole.distinct} distinct tokens could be scored; give more rollouts"
        reasons = (few,) * (sums.whole.distinct < constants.FEWEST_ROLLOUT_TOKENS and not findings)
        notes = [f"against the oracle: {_beside(sums.own, sums.rounding)}"] * bool(sums.own.count)
        notes += [f"its values are {reading}, and were judged as such"] * (reading.sampling != RAW)
        notes += ["the figures here were taken after that shift was undone"] * bool(reading.shift)
        groups = {"position": sums.by_position, "request length": sums.by_length}
        notes += [
            f"its error as a multiple of rounding, by {name}: {_spans(each)}"
            for name, each in groups.items()
            if each
        ]
        figures = {"against_the_oracle": _figures(sums.own, sums.rounding)}
        figures |= {f"by_{name.replace(' ', '_')}": _multiples(each) for name, each in groups.items()}
        tally = Tally(requests=sums.requests, steps=sums.whole.count, margin=margin)
        doubts = doubting(Code.TOO_LITTLE, *reasons)
        said = Judgement(tuple(findings), doubts, tuple(notes), _UNSEEN, tally=tally, figures=figures)
        return said if findings else said + _staleness(sums, self._precision)

    def _sides_differ(self) -> bool:
        """Two readings may differ by less than rounding, and then either may have been chosen."""
        rounding = self._sums[SIDES[0]].whole
        usual = (
            constants.PRECISIONS[self._precision].rms_multiple * rounding.rounding / max(rounding.count, 1)
        )
        return self._between.figures["mean_absolute_difference"] > usual

    def _misread(self, side: str) -> Iterator[Finding]:
        reading, declared, place = self._readings[side], self._declared, "over all tokens"
        if reading.shift:
            other = "next" if reading.shift > 0 else "previous"
            yield Finding("shift", f"off by one: each value is that of the {other} token", place=place)
        if reading.sampling not in (RAW, declared, declared and Sampling(declared.temperature)):
            message = f"its values look {reading}; if they are meant to, give --sampling '{reading.sampling}'"
            yield Finding("processed", message, place=place)
        elif reading.sampling != RAW and self._sides_differ():
            # The side that does more to its values is named.
            others = [each for each in self._readings.values() if each.sampling != reading.sampling]
            if others and (others[0].sampling == RAW or reading.sampling == declared):
                message = (
                    f"its values are {reading} and the other side's are {others[0]}, which biases their ratio"
                )
                yield Finding("processed", message, place=place)


def _figures(own: Gap, rounding: Gap) -> dict[str, float]:
    beside = {f"{name}_of_rounding": value for name, value in rounding.figures.items()}
    return own.figures | beside if own.count else {}


def _beside(own: Gap, rounding: Gap) -> str:
    def shown(gap: Gap, name: str) -> str:
        return f"{gap.figures[name]:.{6 if 'ratio' in name else 3}g}"

    return ", ".join(
        f"{words} {shown(own, name)} (rounding alone {shown(rounding, name)})"
        for name, words in _FIGURES.items()
    )


def _multiples(groups: dict[int, Group]) -> dict[str, float]:
    return {span_under(power): each.error / each.rounding for power, each in sorted(groups.items())}


def _spans(groups: dict[int, Group]) -> str:
    return ", ".join(f"{span}: {multiple:.3g}" for span, multiple in _multiples(groups).items())
