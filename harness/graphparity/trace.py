"""A trace: one side's tokens and log-probabilities at each step, as flat arrays with offsets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from graphparity.base.judgement import Finding
from graphparity.base.sampling import Draws

Experts = NDArray[np.int16]  # [tokens, layers, experts a token], each token's in rising order

# In a model with indexers, each list is filled up with at least one of these, which tell its kind.
END_OF_EXPERTS, END_OF_KEYS = 32766, 32767

# Models rule a token out with the dtype's most negative number, which would swamp a mean.
RULED_OUT = -10_000

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Features = dict[str, bool | str]


_COLUMNS = {
    "tokens": ("token", np.int64),
    "token_logprobs": ("token_logprob", np.float64),
    "top_ids": ("top_ids", np.int64),
    "top_logprobs": ("top_logprobs", np.float64),
    "probe_logprobs": ("probe_logprobs", np.float64),
    "vocab_mean": ("vocab_mean", np.float64),
    "vocab_nonfinite": ("vocab_nonfinite", np.int64),
    "logit_scale": ("logit_scale", np.float64),
    "left_out": ("left_out", np.bool_),
    "jump": ("jump", np.float64),
    "noise": ("noise", np.float64),
    "effects": ("effects", np.float64),
}


@dataclass(frozen=True, eq=False)
class Routes:
    """Request r owns rows offsets[r] to offsets[r + 1]: one for each position that it was fed."""

    offsets: NDArray[np.int64]
    experts: Experts
    # From the oracle, each [tokens, layers, 2]: for the choice of experts, and for that of their groups.
    lead: NDArray[np.float64] | None = None  # of the chosen over the rest, by its own scores; may be negative
    scale: NDArray[np.float64] | None = None  # the size of the largest score

    @staticmethod
    def of(requests: Sequence[Experts]) -> "Routes":
        return Routes(np.cumsum([0, *map(len, requests)], dtype=np.int64), np.concatenate(requests))

    def span(self, request: int) -> slice:
        return slice(int(self.offsets[request]), int(self.offsets[request + 1]))

    def of_request(self, request: int) -> Experts:
        return self.experts[self.span(request)]

    def only(self, requests: Sequence[int]) -> "Routes":
        return Routes.of([self.of_request(request) for request in requests])

    def then(self, later: "Routes") -> "Routes":
        lead, scale = (
            None if ours is None or theirs is None else np.concatenate([ours, theirs])
            for ours, theirs in ((self.lead, later.lead), (self.scale, later.scale))
        )
        offsets = np.concatenate([self.offsets, self.offsets[-1] + later.offsets[1:]])
        return Routes(offsets, np.concatenate([self.experts, later.experts]), lead, scale)


@dataclass(frozen=True)
class Path:
    """How one step ran. Parts are named by their canonical strings."""

    ran: tuple[str, ...] = ()
    excused: tuple[str, ...] = ()  # parts that declared that this step is not theirs
    rows: int | None = None
    padded_to: int | None = None
    # Under a scheduler: what happened to this request since its last step, and this step in words.
    events: tuple[str, ...] = ()
    story: str = ""
    tick: int | None = None  # which call of the model it was
    decode_only: bool = False  # that call had the shape of a decode step
    other_routes: bool = False  # the tokens behind it were computed again later, and took other experts
    hit: int = 0  # tokens that an engine's prefix cache supplied


@dataclass(frozen=True)
class Step:
    """One row of a trace, for runners to build traces from."""

    token: int
    token_logprob: float
    top_ids: Sequence[int] | Ints
    top_logprobs: Sequence[float] | Floats
    probe_logprobs: Sequence[float] | Floats | None = None
    vocab_mean: float | None = None
    vocab_nonfinite: int | None = None
    logit_scale: float | None = None
    jump: float | None = None
    noise: float | None = None
    effects: Sequence[Sequence[float]] | Floats | None = None
    path: Path = Path()
    left_out: bool = False  # the side's answer could not be read, and made-up values hold its place


@dataclass(frozen=True, eq=False)
class Trace:
    """One side's steps. Request r owns rows offsets[r] to offsets[r + 1]. An unfilled column is None."""

    offsets: Ints  # [requests + 1]
    tokens: Ints  # [steps] what the runner itself emitted
    token_logprobs: Floats  # [steps]
    top_ids: Ints  # [steps, K] best first
    top_logprobs: Floats  # [steps, K]
    paths: tuple[Path, ...]  # [steps]
    probe_logprobs: Floats | None = None  # [steps, probes]
    vocab_mean: Floats | None = None  # [steps] of the finite log-probabilities
    vocab_nonfinite: Ints | None = None  # [steps] how many others there are
    logit_scale: Floats | None = None  # [steps] the size of the largest logit
    jump: Floats | None = None  # [steps] how far a near-tied discrete choice inside the model can move it
    # An anchor has these where rounding is coarse.
    noise: Floats | None = None  # [steps] the rms of what rounding does to the probes
    effects: Floats | None = None  # [steps, `Noise.fits`, probes] what each likely error does to them
    left_out: Bools | None = None  # [steps] those that are never compared
    forced: bool = False  # it was fed the guide's tokens
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each part did, by part name
    doubts: tuple[str, ...] = ()  # why the runner itself cannot vouch for its path
    texts: dict[int, str] = field(default_factory=dict)  # token id to text, for messages
    # What an engine itself shows that it used. One that it shows to be off is False; an unknown is absent.
    features: Features = field(default_factory=dict)
    tokens_only: bool = False  # its log-probabilities were false, and NaN stands in their place
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()  # faults that show on this side alone, with no comparison
    routes: Routes | None = None  # of a mixture of experts, where they can be read
    stopped_early: bool = False  # `RunSpec.until` ended the run, so the later requests are not missing

    @staticmethod
    def of(requests: Sequence[Sequence[Step]], **extras: Any) -> "Trace":
        steps = [step for request in requests for step in request]
        columns: dict[str, Any] = {}
        for column, (attribute, dtype) in _COLUMNS.items():
            values = [getattr(step, attribute) for step in steps]
            filled = all(value is not None for value in values)
            columns[column] = np.array(values, dtype=dtype) if filled else None
        offsets = np.cumsum([0, *map(len, requests)], dtype=np.int64)
        return Trace(offsets=offsets, paths=tuple(step.path for step in steps), **columns, **extras)

    @property
    def request_count(self) -> int:
        return len(self.offsets) - 1

    def span(self, request: int) -> slice:
        return slice(int(self.offsets[request]), int(self.offsets[request + 1]))

    def only(self, requests: Sequence[int]) -> "Trace":
        """These requests' steps, with all that the trace says of the whole run."""
        rows = rows_of(self.offsets, requests)
        offsets = np.cumsum([0, *np.diff(self.offsets)[list(requests)]])
        columns = {name: each[rows] for name in _COLUMNS if (each := getattr(self, name)) is not None}
        paths, routes = tuple(self.paths[row] for row in rows), self.routes and self.routes.only(requests)
        return replace(self, offsets=offsets, paths=paths, routes=routes, **columns)

    def then(self, later: "Trace") -> Self:
        """This trace's requests, and then another's. A column that either lacks is absent."""
        pairs = {name: (getattr(self, name), getattr(later, name)) for name in _COLUMNS}
        columns: dict[str, Any] = {
            name: None if ours is None or theirs is None else np.concatenate([ours, theirs])
            for name, (ours, theirs) in pairs.items()
        }
        offsets = np.concatenate([self.offsets, self.offsets[-1] + later.offsets[1:]])
        routes = self.routes and later.routes and self.routes.then(later.routes)
        return replace(self, offsets=offsets, paths=self.paths + later.paths, routes=routes, **columns)

    def guide(self) -> "Guide":
        return Guide(self.offsets, self.tokens, self.top_ids, self.routes)


@dataclass(frozen=True, eq=False)
class OracleTrace(Trace):
    """The oracle's trace, with the further runs that it makes where rounding is coarse."""

    reruns: tuple[Trace, ...] = ()  # in the reference's own precision, each with other rounding
    altered: dict[str, Trace] = field(default_factory=dict)  # with one likely error each, by its name
    draws: Draws | None = None  # of a sampled workload


@dataclass(frozen=True, eq=False)
class Guide:
    """The reference's tokens, for teacher forcing, and its top ids, whose log-probabilities to report."""

    offsets: Ints  # [requests + 1]
    tokens: Ints  # [steps]
    probes: Ints  # [steps, K]
    routes: Routes | None = None  # for the oracle to follow

    def length(self, request: int) -> int:
        return int(self.offsets[request + 1] - self.offsets[request])

    def row(self, request: int, step: int) -> int:
        """A step's row. A free run may outlast the guide; such steps are never compared, so any will do."""
        return int(self.offsets[request]) + min(step, self.length(request) - 1)

    def tokens_of(self, request: int) -> list[int]:
        return [int(token) for token in self.tokens[self.offsets[request] : self.offsets[request + 1]]]

    def only(self, requests: Sequence[int]) -> "Guide":
        rows, offsets = rows_of(self.offsets, requests), np.cumsum([0, *map(self.length, requests)])
        return Guide(
            offsets, self.tokens[rows], self.probes[rows], self.routes and self.routes.only(requests)
        )


def rows_of(offsets: Ints, requests: Sequence[int]) -> Ints:
    return np.concatenate([np.arange(offsets[request], offsets[request + 1]) for request in requests])


def emitted_in(requests: Sequence[Sequence[Step]]) -> Callable[[int], list[int]]:
    """The answers of a run whose list of requests is still growing."""
    return lambda number: [step.token for step in requests[number]]
