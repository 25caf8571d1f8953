"""A trace file's fields, as docs/trace-format.md describes them, and their validation."""

import base64
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphparity.base.inputs import PLAIN, Inputs
from graphparity.base.judgement import Finding, Noise
from graphparity.base.sizes import LARGEST_TOKEN_ID
from graphparity.errors import UsageError
from graphparity.stats.constants import SAME_NORM
from graphparity.stats.noise import flaw_of

FORMAT, TRACE_SCHEMA = "graphparity-trace", 2
HALVES, DOUBLES, SHORTS, FLAGS = "<f2", "<f8", "<i2", "?"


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
    rows: int | None = None
    padded_to: int | None = None
    left_out: bool = False


@dataclass(frozen=True)
class AnchorStep:
    """The oracle's step; where none ran, the reference's own."""

    probe_logprobs: tuple[float, ...]  # for the reference's top ids
    vocab_mean: float | None = None
    logit_scale: float | None = None
    jump: float = 0.0
    noise: float | None = None
    effects: str | None = None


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
    inputs: Inputs = PLAIN
    text: str | None = None  # the end of its prompt
    anchor: tuple[AnchorStep, ...] | None = None


@dataclass(frozen=True)
class StoredRoutes:
    """Packed arrays, one for each request."""

    layers: int
    per_token: int
    experts: tuple[str, ...]
    near_ties: tuple[str, ...] = ()  # a reference's: [positions, layers]
    # What a live oracle needs to judge other routes, each [positions, layers, 2].
    leads: tuple[str, ...] = ()
    lead_noise: tuple[str, ...] = ()


@dataclass(frozen=True)
class Weights:
    digest: str
    # For weights that code draws at random: torch's draws differ in their last bits between CPUs.
    norm: float | None = None
    drawn_on: str | None = None

    def same_as(self, other: "Weights") -> bool:
        if self.drawn_on == other.drawn_on or self.norm is None or other.norm is None:
            return self.digest == other.digest
        return math.isclose(self.norm, other.norm, rel_tol=SAME_NORM)


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a file says of its whole side."""

    name: str = ""
    case: dict[str, Any] = field(default_factory=dict)  # a golden file's: the options that make it stale
    weights: Weights | None = None  # likewise
    engine: str
    model: str = ""
    mode: str = ""
    dtype: str = ""
    precision: str = ""  # if it is not the dtype, as for a quantized side
    vocabulary: int | None = None
    context: int = 0
    windows: tuple[int, ...] = ()
    spelling: tuple[int, ...] = ()
    waive_evidence: bool = False
    seed: int | None = None  # it draws the weights of an updated batch
    provenance: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StoredTrace(Header):
    schema: int
    requests: tuple[StoredRequest, ...]
    tokens_only: bool = False
    features: dict[str, bool | str] = field(default_factory=dict)
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    noise: Noise | None = None
    oracle: dict[str, Any] = field(default_factory=dict)  # its provenance
    routes: StoredRoutes | None = None
    texts: dict[str, str] = field(default_factory=dict)


def flaws(stored: StoredTrace) -> Iterator[str]:
    """What is wrong with a stored trace. Read only the first: each assumes that none came before it."""
    if not stored.requests:
        yield "it has no requests"
    for number, request in enumerate(stored.requests):
        if not request.prompt or not request.steps:
            yield f"requests[{number}] needs at least one prompt token and one step"
        if not all(0 <= token <= LARGEST_TOKEN_ID for token in request.prompt):
            yield f"requests[{number}].prompt holds a number that is no token id"
        for index, step in enumerate(request.steps):
            for flaw in _step_flaws(step, stored.requests[0].steps[0], stored.tokens_only):
                yield f"requests[{number}].steps[{index}] {flaw}"
        widths = [len(step.probe_logprobs) for step in request.anchor or ()]
        if stored.noise and widths != [len(step.top_ids) for step in request.steps]:
            yield f"requests[{number}] needs an anchor for each step and top id, since the file has noise"
        for each in request.anchor or ():
            sizes = (each.jump, each.logit_scale or 0, abs(each.vocab_mean or 0))
            if not (all(0 <= x < math.inf for x in sizes) and all(x < math.inf for x in each.probe_logprobs)):
                yield f"the anchor of requests[{number}] holds NaN, infinity or a negative size"
    fed = {step.fed is not None for request in stored.requests for step in request.steps[:-1]}
    if len(fed) > 1:
        yield "only some steps have `fed`; a forced trace gives it for all but each request's last"
    if stored.noise and (problem := flaw_of(stored.noise)):
        yield problem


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
    if not 0 <= (step.logit_scale or 0) < math.inf:
        yield "needs a finite logit_scale, 0 or more"


def pack(values: ArrayLike, kind: str) -> str:
    return base64.b64encode(zlib.compress(np.asarray(values, kind).tobytes())).decode()


def unpack(text: str, kind: str, shape: tuple[int, ...], what: str) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(kind).itemsize
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
        values = np.frombuffer(raw, kind).reshape(shape)
    except (ValueError, OverflowError, zlib.error):
        raise UsageError(f"{what} do not unpack to {' x '.join(map(str, shape))} values") from None
    if kind != DOUBLES and not np.isfinite(values).all():
        raise UsageError(f"{what} hold NaN or infinity")
    return values
