"""Routes: the experts that each token was given in each layer, and the keys that an indexer chose for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphparity.base.errors import UsageError
from graphparity.base.packing import FLAGS, SHORTS, pack, unpack
from graphparity.base.workload import Workload

Experts = NDArray[np.int16]  # [tokens, layers, experts a token], each token's in rising order

# In a model with indexers, each list is filled up with at least one of these, which tell its kind.
END_OF_EXPERTS, END_OF_KEYS = 32766, 32767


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
class StoredRoutes:
    """Routes in a file: packed arrays, one for each request."""

    layers: int
    per_token: int
    experts: tuple[str, ...]
    near_ties: tuple[str, ...] = ()  # a reference's: [positions, layers]

    @staticmethod
    def of(routes: Routes, tied: NDArray[np.bool_] | None) -> "StoredRoutes":
        spans = [routes.span(request) for request in range(len(routes.offsets) - 1)]
        experts = tuple(pack(routes.experts[span], SHORTS) for span in spans)
        ties = () if tied is None else tuple(pack(tied[span], FLAGS) for span in spans)
        return StoredRoutes(routes.experts.shape[1], routes.experts.shape[2], experts, ties)

    def read(self, workload: Workload, steps: NDArray[np.int64]) -> tuple[Routes, NDArray[np.bool_] | None]:
        """The routes and their near ties, for a trace with these offsets."""
        positions = (np.diff(steps) + [len(request.prompt) - 1 for request in workload.requests]).tolist()
        counts = {len(self.experts), len(self.near_ties) or len(positions), len(positions)}
        if len(counts) > 1 or min(self.layers, self.per_token) < 1:
            raise UsageError("its routes are not those of its requests")
        experts = [
            np.sort(unpack(text, SHORTS, (count, self.layers, self.per_token), "a request's routes"))
            for text, count in zip(self.experts, positions, strict=True)
        ]
        ties = [
            unpack(text, FLAGS, (count, self.layers), "a request's near ties")
            for text, count in zip(self.near_ties, positions, strict=False)
        ]
        return Routes.of(experts), np.concatenate(ties) if ties else None
