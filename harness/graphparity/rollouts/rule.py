"""The verdict on one side's sums. Every limit is a multiple of what rounding gives on the same tokens."""

from collections.abc import Iterator

from graphparity.base.check import Finding
from graphparity.rollouts.sums import Group, Sums
from graphparity.rule import tolerance
from graphparity.rule.fit import Fitted, diagnosis
from graphparity.rule.likely_errors import LIKELY_ERRORS
from graphparity.rule.tolerance import PRECISIONS


def weigh(sums: Sums, precision: str) -> tuple[list[Finding], float]:
    """The findings, and the largest figure over its limit."""
    if not sums.whole.count:
        return list(_not_numbers(sums)), float("inf")
    tests = list(_tests(sums, PRECISIONS[precision].rms_multiple))
    shares = [(each.error or 0.0) / (each.limit or 1.0) for each in tests]
    over = [each for each, share in zip(tests, shares, strict=True) if share > 1]
    fits = sorted(_fits(sums), key=lambda each: -each.explains)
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
    limit = max(tolerance.TOKEN_WORST_MULTIPLE * sums.worst_rounding, tolerance.TOKEN_MEAN_MULTIPLE * mean)
    place = f"line {line}, position {position}"
    yield Finding("logprob", "this token is furthest from the oracle", place=place, error=error, limit=limit)


def _fits(sums: Sums) -> Iterator[Fitted]:
    for name, along in sums.fits.items():
        if along.weight:
            size, error = along.product / along.weight, LIKELY_ERRORS[name]
            doubt = (1 + tolerance.FIT_SAMPLES / along.requests) ** 0.5
            scatter = doubt * max(along.by_token, along.by_request) ** 0.5 / along.weight
            limit = max(tolerance.FIT_MULTIPLE * scatter, error.excused / error.size)
            excess = max(size, 0.0) if error.whole else abs(size)
            explains = along.product * size / max(along.squares, 1e-30)
            yield Fitted(name, size, excess, limit, limit * error.size, explains)


def span_under(power: int) -> str:
    return f"{power // 2 * (power > 32)} to {power - 1}"
