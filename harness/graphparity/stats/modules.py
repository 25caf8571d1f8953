"""The rule for one module: its error on its own input, over the plain module's error on that input.

Both errors are distances from the plain module at higher precision.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphparity.stats import constants
from graphparity.stats.limit import Multiple, rms
from graphparity.trace import Bools, Floats, Ints

ModuleClause = Literal["token", "step", "phase", "column", "size", "scale"]


@dataclass(frozen=True, eq=False)
class Outputs:
    """One output of one module, on the inputs that the candidate's module was given."""

    candidate: Floats  # [tokens, width]
    plain: Floats  # [tokens, width]
    wide: Floats  # [tokens, width] the plain module at higher precision
    calls: Ints  # [tokens] which call of the model
    positions: Ints  # [tokens]
    decoded: Bools  # [tokens]
    by_scale: Floats | None = None  # [tokens, width] the slope of `wide` in the log of the attention scale


@dataclass(frozen=True, eq=False)
class Figure:
    """What one clause measured on some of the tokens."""

    clause: ModuleClause
    tokens: Ints
    value: float  # a ratio to the plain module's error; for a size or a scale, a signed share
    limit: float
    column: int | None = None

    @property
    def margin(self) -> float:
        return abs(self.value) / self.limit


@dataclass(frozen=True, eq=False)
class Weighed:
    ratios: Floats  # [tokens] the candidate's error over the plain module's
    noise: Floats  # [tokens] the plain module's error, with its floors
    figures: tuple[Figure, ...]


def weigh_module(outputs: Outputs, precision: str) -> Weighed:
    """Every clause's figure, for prefill and decode apart. `plain` and `wide` must be finite."""
    rounding, wide = constants.PRECISIONS[precision], outputs.wide
    error = np.nan_to_num(outputs.candidate - wide, nan=1e30, posinf=1e30, neginf=-1e30)
    plain_error = rounding.module_slack * (outputs.plain - wide)
    size = _lengths(wide)
    size = np.where(size > 0, size, size.max() or 1.0)
    own = _lengths(plain_error) / size
    floor = np.maximum(
        constants.MODULE_FLOOR_UNITS * rounding.module_unit, constants.ANGLE_ERROR * outputs.positions
    )
    # One token's error may be small by luck, so none is held to less than the median token's.
    is_sink = (outputs.positions == 0) & (np.abs(wide).max(axis=1) > constants.HUGE_SHARE * size)
    least = np.maximum(np.median(own), floor) * np.where(is_sink, constants.FIRST_TOKEN, 1)
    noise = size * np.maximum(own, least)
    ratios = _lengths(error) / noise
    directions: dict[ModuleClause, Floats | None] = {"size": wide, "scale": outputs.by_scale}
    figures: list[Figure] = []
    for phase in (np.flatnonzero(outputs.decoded == decoded) for decoded in np.unique(outputs.decoded)):
        figures += _ratio_figures(ratios, phase, outputs.calls[phase])
        allowed = np.maximum(np.abs(plain_error[phase]), floor[phase, None] * np.abs(wide[phase]))
        figures.append(_column_figure(error[phase], allowed, noise[phase], phase))
        for clause, direction in directions.items():
            if direction is not None and direction[phase].any():
                along = (each[phase] / noise[phase, None] for each in (direction, error, plain_error))
                figures.append(Figure(clause, phase, *_bias(*along, unit=rounding.module_unit)))
    return Weighed(ratios, noise, tuple(figures))


def _ratio_figures(ratios: Floats, phase: Ints, calls: Ints) -> Iterator[Figure]:
    """All of a phase's tokens, each call's, and the worst alone: an error in a few is not diluted."""
    groups: list[tuple[ModuleClause, Ints]] = [("phase", phase), ("token", phase[[ratios[phase].argmax()]])]
    groups += [("step", phase[calls == call]) for call in np.unique(calls)]
    return (
        Figure(clause, each, rms(ratios[each]), constants.MODULE_RATIO.over(len(each)))
        for clause, each in groups
    )


def _column_figure(error: Floats, allowed: Floats, noise: Floats, phase: Ints) -> Figure:
    ours, theirs = (np.square(each / noise[:, None]).mean(axis=0) for each in (error, allowed))
    ratios = np.sqrt(ours / np.maximum(theirs, 1 / len(theirs)))
    return Figure(
        "column",
        phase,
        float(ratios.max()),
        constants.MODULE_COLUMN_RATIO.over(len(phase)),
        int(ratios.argmax()),
    )


def _bias(direction: Floats, error: Floats, plain_error: Floats, *, unit: float) -> tuple[float, float]:
    """How much of `direction` the error holds, and its limit. Rounding has no direction."""
    weight = np.square(direction).sum()
    ours, theirs = ((each * direction).sum() / weight for each in (error, plain_error))
    return float(ours), float(
        Multiple(constants.BIAS_UNITS * unit + abs(theirs), constants.BIAS_NOISES).over(weight)
    )


def near_ties(gaps: Floats, wobbles: Floats, swapped: Bools, precision: str) -> Bools:
    """The tokens for which rounding may choose other experts. Both are shares of the scores' range.

    A token's own wobble is one draw. One that is seen to have `swapped` may have met the worst of any token.
    """
    wobble = np.maximum(wobbles, np.median(wobbles))
    near: Bools = gaps <= np.maximum(
        constants.TIE_WOBBLES * wobble, constants.TIE_UNITS * constants.PRECISIONS[precision].module_unit
    )
    near |= swapped & (gaps <= wobbles.max())
    return near


def is_undone(error: Floats, effect: Floats) -> bool:
    """Whether an enclosing module's `error` lacks the `effect` that a difference inside should have on it."""
    return bool(np.median(_over(_lengths(error - effect), _lengths(error))) > constants.UNDONE)


def is_idle(ratio: float, effect: Floats, effect_of_rounding: Floats) -> bool:
    """Whether a difference of `ratio` roundings does nothing to an enclosing module, as a bias on keys."""
    left = float(np.median(_over(_lengths(effect), _lengths(effect_of_rounding))))
    return left <= constants.IDLE_ROUNDINGS and constants.IDLE_ROUNDINGS * max(left, 1.0) <= ratio


def _lengths(vectors: Floats) -> Floats:
    norms: Floats = np.sqrt(np.einsum("tw,tw->t", vectors, vectors))
    return norms


def _over(above: Floats, below: Floats) -> Floats:
    return above / np.maximum(below, 1e-30)


@dataclass(frozen=True)
class Judged:
    """A module's worst figure, and its worst token."""

    module: str
    ratio: float  # its error over the plain module's, in that figure's phase
    clause: ModuleClause
    value: float
    limit: float
    column: int | None
    request: int
    step: int
    position: int

    @property
    def margin(self) -> float:
        return abs(self.value) / self.limit


@dataclass(frozen=True)
class ModuleReport:
    right: tuple[Judged, ...] = ()
    wrong: tuple[Judged, ...] = ()  # the innermost that explain an error, the worst first
    rewritten: tuple[str, ...] = ()  # they differ, but what encloses them does not show it
    unjudged: tuple[str, ...] = ()  # outermost modules of which no part is shared
    notes: tuple[str, ...] = ()
