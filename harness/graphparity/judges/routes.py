"""Judges a side's choice of experts apart from its numbers: each other choice must be a near tie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np

from graphparity.base.judgement import Finding
from graphparity.base.workload import Workload
from graphparity.judges.pairs import Pairs
from graphparity.stats.constants import ROUTE_MULTIPLE, ROUTE_RMS_MULTIPLE, SAME_NUMBERING
from graphparity.stats.noise import Measured, Tolerance
from graphparity.trace import (
    END_OF_EXPERTS,
    END_OF_KEYS,
    Bools,
    Experts,
    Floats,
    Ints,
    Routes,
    Trace,
    rows_of,
)

Columns = TypeVar("Columns", Trace, Routes)
_tail = np.vectorize(lambda z: math.erfc(z / math.sqrt(2)) / 2, otypes=[float])


@dataclass(frozen=True, eq=False)
class Routed:
    pairs: Pairs  # the steps that can still be compared
    findings: tuple[Finding, ...] = ()
    pooled: tuple[Finding, ...] = ()  # with an error and a limit, whether broken or not
    rerouted: int = 0


def can_follow(measured: Measured, candidate: Trace) -> bool:
    ours, theirs = measured.anchor.routes, candidate.routes
    return bool(measured.routing and ours and theirs and ours.experts.shape[1:] == theirs.experts.shape[1:])


def routes_taken(workload: Workload, ours: Routes, theirs: Routes, pairs: Pairs) -> Routes:
    """The anchor's routes, with the candidate's in their place for every token behind a compared step."""
    experts = ours.experts.copy()
    for request, count in enumerate(_tokens_fed(workload, pairs).tolist()):
        if count:
            experts[ours.span(request)][:count] = theirs.of_request(request)[:count]
    return Routes(ours.offsets, experts)


def with_followed(measured: Measured, workload: Workload, numbers: Sequence[int], oracle: Trace) -> Measured:
    """Put the oracle's run of these requests, on a candidate's routes, in place of its first."""
    anchor, ours, theirs = measured.anchor, measured.anchor.routes, oracle.routes
    if not (ours and theirs and measured.routing):
        return measured
    rerouted = np.zeros(len(anchor.tokens), dtype=bool)
    for at, number in enumerate(numbers):
        first = int(np.argwhere(ours.of_request(number) != theirs.of_request(at))[0, 0])
        rerouted[anchor.span(number)][_step_at(workload, number, first) :] = True
    routes = _spliced(ours, theirs, rows_of(ours.offsets, numbers))
    return replace(
        measured,
        anchor=replace(_spliced(anchor, oracle, rows_of(anchor.offsets, numbers)), routes=routes),
        routing=replace(measured.routing, rerouted=rerouted),
    )


def _spliced(whole: Columns, part: Columns, rows: Ints) -> Columns:
    columns = {}
    for name, column in vars(part).items():
        if isinstance(column, np.ndarray) and name != "offsets" and getattr(whole, name) is not None:
            columns[name] = getattr(whole, name).copy()
            columns[name][rows] = column
    return replace(whole, **columns)


def are_renumbered(measured: Tolerance, candidate: Trace) -> bool:
    """Whether the routes have so little in common that the sides may number their experts differently."""
    if not (isinstance(measured, Measured) and can_follow(measured, candidate)):
        return False
    ours, theirs = cast(Routes, measured.anchor.routes), cast(Routes, candidate.routes)
    counts = np.minimum(np.diff(ours.offsets)[: len(theirs.offsets) - 1], np.diff(theirs.offsets)).tolist()
    left, right = (
        np.concatenate([routes.of_request(at)[:count] for at, count in enumerate(counts)])
        for routes in (ours, theirs)
    )
    layers = np.flatnonzero(left[0, :, -1] != END_OF_KEYS)
    width = int((left[0, layers] < END_OF_EXPERTS).sum(axis=1).max(initial=1))
    shared = (left[:, layers, :width, None] == right[:, layers, None, :width]).any(axis=3)
    return bool(shared.mean(axis=(0, 2)).min(initial=1) < SAME_NUMBERING)


def judge_routes(workload: Workload, measured: Measured, candidate: Trace, pairs: Pairs) -> Routed:
    """Judge the choices that the oracle followed. From the first that it did not, nothing is compared."""
    ours, routing = measured.anchor.routes, measured.routing
    assert ours and routing and candidate.routes
    theirs = routes_taken(workload, ours, candidate.routes, pairs)
    differs = (ours.experts != theirs.experts).any(axis=2)
    fed = _tokens_fed(workload, pairs)
    judged, findings, kept = np.zeros(len(differs), dtype=bool), [], np.ones(len(pairs), dtype=bool)
    for request in np.flatnonzero(fed).tolist():
        first, count = int(ours.offsets[request]), int(fed[request])
        for position, layer in np.argwhere(differs[ours.span(request)])[:1].tolist():
            count = position
            kept &= (pairs.requests != request) | (pairs.steps < _step_at(workload, request, position))
            if not routing.tied[first + position, layer]:
                why = f"the reference's {_listed(ours.experts[first + position, layer])} were no near tie"
                findings.append(_finding(workload, theirs, first + position, layer, why))
        judged[first : first + count] = True
    pooled = _regrets(workload, ours, routing.noise, judged) if routing.noise is not None else ()
    rerouted = ~kept if routing.rerouted is None else ~kept | routing.rerouted[pairs.reference_rows]
    kept &= np.array([not candidate.paths[row].other_routes for row in pairs.candidate_rows])
    return Routed(pairs.only(kept), tuple(findings), pooled, len(np.unique(pairs.requests[rerouted])))


def _regrets(workload: Workload, routes: Routes, each: Floats, judged: Bools) -> tuple[Finding, ...]:
    """The worst choice by the oracle's scores, and whether near ties go wrong more often than they should."""
    assert routes.lead is not None
    own_rows = [at in batch.rows for batch in workload.batches for at in range(len(batch.requests))]
    judged = judged & np.repeat(own_rows, np.diff(routes.offsets))  # a scored prompt counts once
    leads = np.where(judged[:, None, None], routes.lead / each, np.inf)
    token, layer, level = np.unravel_index(leads.argmin(), leads.shape)
    rival = "key" if routes.experts[token, layer, -1] == END_OF_KEYS else ("expert", "group")[level]
    why = f"by the oracle's scores another {rival} leads by more than a near tie"
    worst = replace(
        _finding(workload, routes, int(token), int(layer), why),
        error=max(0.0, -float(routes.lead[token, layer, level])),
        limit=ROUTE_MULTIPLE * float(each[token, layer, level]),
    )
    close = leads[np.abs(leads) < 3 * ROUTE_MULTIPLE]
    expected = float((close**2 * _tail(np.abs(close) / ROUTE_RMS_MULTIPLE)).sum())
    message = f"{(leads < 0).sum()} choices of experts go against the oracle's scores: too many for rounding"
    error, limit = np.sqrt([np.square(np.minimum(leads, 0)).sum(), 2 * expected + ROUTE_MULTIPLE**2])
    return worst, Finding(
        "route-drift", message, place="over all tokens", error=float(error), limit=float(limit)
    )


def _finding(workload: Workload, routes: Routes, token: int, layer: int, why: str) -> Finding:
    request = int(np.searchsorted(routes.offsets, token, side="right")) - 1
    position = token - int(routes.offsets[request])
    are_keys = routes.experts[token, :, -1] == END_OF_KEYS
    number = int((are_keys[:layer] == are_keys[layer]).sum())
    where, what = f"expert layer {number}", f"the experts {_listed(routes.experts[token, layer])}"
    if are_keys[layer]:
        where, what = f"indexer {number}", "other keys"
    message = f"in {where}, the token at position {position} got {what}; {why}"
    return Finding("route", message, request, _step_at(workload, request, position))


def _listed(choice: Experts) -> str:
    return "keys" if choice[-1] == END_OF_KEYS else str(choice[choice < END_OF_EXPERTS].tolist())


def _step_at(workload: Workload, request: int, position: int) -> int:
    """The first step that sees this position."""
    return max(0, position - len(workload.requests[request].prompt) + 1)


def _tokens_fed(workload: Workload, pairs: Pairs) -> Ints:
    """For each request, how many of its positions stand behind a compared step."""
    steps = np.bincount(pairs.requests, minlength=len(workload.requests))
    return np.where(steps > 0, steps + np.array([len(each.prompt) for each in workload.requests]) - 1, 0)
