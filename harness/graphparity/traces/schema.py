"""A trace file's fields, as docs/trace-format.md describes them, and their validation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from graphparity.base.check import Noise
from graphparity.base.limits import LARGEST_TOKEN_ID
from graphparity.base.routes import StoredRoutes
from graphparity.base.rule_number import FIRST_RULE
from graphparity.rule.noise import flaw_of

FORMAT = "graphparity-trace"
SCHEMA = 1


@dataclass(frozen=True)
class StoredStep:
    token: int
    logprob: float | None = None
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    fed: int | None = None
    probe_ids: tuple[int, ...] | None = None
    probe_logprobs: tuple[float, ...] | None = None
    vocab_mean: float | None = None
    vocab_nonfinite: int | None = None
    logit_scale: float | None = None
    jump: float | None = None
    noise: float | None = None
    effects: str | None = None
    rows: int | None = None
    padded_to: int | None = None


@dataclass(frozen=True)
class StoredRequest:
    prompt: tuple[int, ...]
    steps: tuple[StoredStep, ...]
    batch: int = 0
    reload_weights: bool = False
    scored: bool = False
    crowded: bool = False
    updated: bool = False
    arrives: int = 0
    stop_ids: tuple[int, ...] = ()
    max_steps: int | None = None  # how many were asked for, where a stop id ended it sooner
    anchor: tuple[StoredStep, ...] | None = None  # what the noise was measured from


@dataclass(frozen=True)
class StoredTrace:
    format: str
    schema: int
    engine: str
    requests: tuple[StoredRequest, ...]
    rule: int = FIRST_RULE
    model: str = ""
    mode: str = ""
    dtype: str = ""
    vocabulary: int | None = None
    tokens_only: bool = False
    features: dict[str, bool | str] = field(default_factory=dict)
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    waive_evidence: bool = False
    noise: Noise | None = None
    routes: StoredRoutes | None = None
    texts: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)


def flaws(stored: StoredTrace) -> Iterator[str]:
    """What is wrong with a stored trace. Read only the first: each assumes that none came before it."""
    if stored.rule < FIRST_RULE:
        yield f"there is no rule {stored.rule}"
    if not stored.requests:
        yield "it has no requests"
    for number, request in enumerate(stored.requests):
        if not request.prompt or not request.steps:
            yield f"requests[{number}] needs at least one prompt token and one step"
        if not all(0 <= token <= LARGEST_TOKEN_ID for token in request.prompt):
            yield f"requests[{number}].prompt holds a number that is no token id"
        if stored.noise and len(request.anchor or ()) != len(request.steps):
            yield f"requests[{number}] needs an anchor for each step, since the file has noise"
    for name in ("steps", "anchor") if stored.noise else ("steps",):
        first = getattr(stored.requests[0], name)[0]
        for number, request in enumerate(stored.requests):
            for index, step in enumerate(getattr(request, name)):
                for flaw in _step_flaws(step, first, stored.tokens_only):
                    yield f"requests[{number}].{name}[{index}] {flaw}"
    fed = {step.fed is not None for request in stored.requests for step in request.steps[:-1]}
    if len(fed) > 1:
        yield "only some steps have `fed`; a forced trace gives it for all but each request's last"
    if stored.noise and flaw_of(stored.noise):
        yield "its noise is not one that `graphparity record` measured; record it again"


def _step_flaws(step: StoredStep, first: StoredStep, tokens_only: bool) -> Iterator[str]:
    numbers = (step.token, step.fed or 0, step.vocab_nonfinite or 0, *step.top_ids, *(step.probe_ids or ()))
    if not all(-1 <= number <= LARGEST_TOKEN_ID for number in numbers):
        yield "holds a number that is no token id"
    if tokens_only:
        return
    if step.logprob is None or not step.top_ids:
        yield "needs logprob, top_ids and top_logprobs"
    if not len(step.top_ids) == len(step.top_logprobs) == len(first.top_ids):
        yield f"needs {len(first.top_ids)} top_ids and as many top_logprobs, like the first step"
    if len(set(step.top_ids)) != len(step.top_ids):
        yield "lists an id twice in top_ids"
    if len({len(each or ()) for each in (step.probe_ids, step.probe_logprobs, first.probe_ids)}) > 1:
        yield "needs as many probe_ids and probe_logprobs as the first step has probe_ids"
    if any(1e-3 < value < math.inf for value in (step.logprob or 0, *step.top_logprobs)):
        yield "holds a value above 0; write natural logarithms of probabilities, not logits or probabilities"
    if not all(0 <= (value or 0) < math.inf for value in (step.logit_scale, step.jump)):
        yield "needs a finite logit_scale and jump, 0 or more"
