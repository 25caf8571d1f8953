"""What differs between a golden file and today, in words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphparity.case import Case
from graphparity.golden.record import Golden, by_request, inputs_of
from graphparity.golden.weights import Weights
from graphparity.rule.noise import gap

_LONGEST_VALUE = 60


def changed_inputs(golden: Golden, case: Case) -> list[str]:
    today = inputs_of(case)
    return [f"the case changed: {change}" for change in _changes(dict.fromkeys(today) | golden.case, today)]


def changed_weights(golden: Golden, today: Weights | None) -> list[str]:
    """Where either digest is unknown, the numbers alone decide."""
    if golden.weights is None or today is None or golden.weights.same_as(today):
        return []
    return [f"the weights changed: their digest was {golden.weights.digest}, and is {today.digest}"]


def changed_provenance(golden: Golden, today: Mapping[str, Any]) -> list[str]:
    changes = "; ".join(_changes(golden.provenance, today))
    return [f"since the file was written: {changes}"] if changes else []


def changed_numbers(old: Golden, new: Golden) -> list[str]:
    if old.workload != new.workload:
        return [f"the workload changed: it had {len(old.steps)} steps, and has {len(new.steps)}"]
    diverged, moves = 0, []
    for number, (before, after) in enumerate(zip(by_request(old), by_request(new), strict=True)):
        for step, (was, now) in enumerate(zip(before, after, strict=False)):
            known = dict(zip(was.probes, was.values, strict=True))
            pairs = [(known[id_], x) for id_, x in zip(now.probes, now.values, strict=True) if id_ in known]
            pairs += [(was.logprob, now.logprob)] * (was.token == now.token)
            if pairs:
                moves.append((float(np.abs(gap(*np.array(pairs).T)).max()), number, step))
            if was.token != now.token:  # later steps have another context
                diverged += 1
                break
    lines = [f"{diverged} of {len(old.workload.requests)} requests now choose other tokens"]
    if moves:
        size, number, step = max(moves)
        lines.append(f"log-probabilities moved by up to {size:.3g} (request {number}, step {step})")
    if old.noise and new.noise:
        was_noise, noise = (golden.levels["spread"].rms for golden in (old.noise, new.noise))
        lines.append(f"the noise was {was_noise:.2g}, and is {noise:.2g}")
    return lines


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in after:
        if key in before and (was := before[key]) != (now := after[key]):
            if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
                place = next(place for place in range(len(was)) if was[place] != now[place])
                key, was, now = f"item {place + 1} of {key}", was[place], now[place]
            yield f"{key} was {_shown(was)}, and is {_shown(now)}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
