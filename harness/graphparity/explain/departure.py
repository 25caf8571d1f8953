"""Compares both sides' activations, to find the first module whose error exceeds the noise."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from graphparity.explain.explanation import Departure
from graphparity.judges.pairs import Pairs
from graphparity.trace import Floats, Ints, Trace

# A fault shows as a step up. After a slow rise, it could have begun in any of the modules before.
_SHARP_RISE = 3.0
# Watching may move the candidate by this share of its error before it counts as another fault.
_SAME_FAULT = 0.5


@dataclass(frozen=True)
class Point:
    module: str
    what: Literal["input", "output", "KV-cache entry"]


@dataclass(frozen=True, eq=False)
class Seen:
    """The activations recorded at one point of the model: one vector for each token."""

    tokens: Ints  # [n, 2] request and position
    values: NDArray[np.float32]  # [n, width]


@dataclass(frozen=True, eq=False)
class Observation(Trace):
    """A trace, with the activations that were recorded while it was made."""

    points: dict[Point, Seen] = field(default_factory=dict)  # in the order in which the model reaches them
    layers: tuple[str, ...] = ()


def departures(
    reference: Observation,
    nudged: Observation,
    candidate: Observation,
    ends: Ints,
    floor: float,
    multiple: float,
) -> dict[Point, Departure]:
    """Error and noise at each point. `ends` is each request's first position where the inputs diverge."""
    found = {}
    for point, seen in reference.points.items():
        if point in candidate.points and candidate.points[point].values.shape[1] == seen.values.shape[1]:
            noise = max(_distance(seen, nudged.points[point], ends), floor)
            error = _distance(seen, candidate.points[point], ends)
            found[point] = Departure(point.module, error, noise, multiple * noise)
    return found


def first_to_leave(found: dict[Point, Departure]) -> Point | None:
    """The first output or cache entry that is out of the noise, if it stands out from all before it."""
    highest = 1.0
    for point, departure in _lasting(found).items():
        if point.what != "input":
            if departure.error > departure.limit:
                return point if departure.error / departure.noise >= _SHARP_RISE * highest else None
            highest = max(highest, departure.error / departure.noise)
    return None


def _lasting(found: dict[Point, Departure]) -> dict[Point, Departure]:
    """`found` without differences that cancel later, as when a fusion moves a scale between modules."""
    quiet = [p.module for p, d in found.items() if p.what == "output" and d.error <= _SHARP_RISE * d.noise]
    order = list(found)
    undone = [Point(module, "input") for module in quiet]
    start = max((order.index(p) for p in undone if p in found and found[p].error > found[p].limit), default=0)
    return {
        point: found[point]
        for point in order[start:]
        if (point.what == "output" and point.module in quiet)
        or not any(f"{point.module}.".startswith(f"{module}.") for module in quiet)
    }


def was_fed_wrongly(module: str, found: dict[Point, Departure]) -> bool:
    """Whether the module's input is already wrong, which puts the fault in the code that called it."""
    fed = found.get(Point(module, "input"))
    return fed is not None and fed.error > _SHARP_RISE * fed.noise


def same_fault(reference: Trace, plain: Trace, watched: Trace, pairs: Pairs) -> bool:
    """Whether the candidate has the same error with its activations recorded as without."""
    if not np.array_equal(plain.offsets, watched.offsets):
        return False
    truth = _numbers(reference)[pairs.reference_rows]
    unwatched, seen = (_numbers(trace)[pairs.candidate_rows] for trace in (plain, watched))
    return bool(np.abs(seen - unwatched).max() <= _SAME_FAULT * np.abs(unwatched - truth).max())


def _numbers(trace: Trace) -> Floats:
    columns = [column for column in (trace.probe_logprobs, trace.vocab_mean) if column is not None]
    return np.nan_to_num(np.column_stack(columns), nan=1e9, posinf=1e9, neginf=-1e9)


def _distance(ours: Seen, theirs: Seen, ends: Ints) -> float:
    """The largest relative difference of any token that both sides saw."""
    keys = [seen.tokens[:, 0] * 2**32 + seen.tokens[:, 1] for seen in (ours, theirs)]
    _, left, right = np.intersect1d(keys[0], keys[1], return_indices=True)
    kept = ours.tokens[left, 1] < ends[ours.tokens[left, 0]]
    expected, actual = ours.values[left[kept]].astype(float), theirs.values[right[kept]].astype(float)
    with np.errstate(invalid="ignore"):
        apart = np.linalg.norm(np.where(expected == actual, 0, expected - actual), axis=1)
    size = np.linalg.norm(np.nan_to_num(expected, posinf=0, neginf=0), axis=1)
    return float(np.nan_to_num(apart / np.maximum(size, 1e-30), nan=np.inf, posinf=np.inf).max(initial=0.0))
