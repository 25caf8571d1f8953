"""Routes: the experts that a mixture of experts gave each token, in each of its layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Experts = NDArray[np.int16]  # [tokens, layers, experts a token], each token's in rising order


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
