"""Whether a model still has the weights that a golden file was written from."""

import math
from dataclasses import dataclass

from graphparity import registry
from graphparity.case import Case
from graphparity.workers.worker import Progress, Worker

# Last-bit differences move the norm by far less than this; another seed moves it by far more.
_SAME_NORM = 1e-6


@dataclass(frozen=True)
class Weights:
    digest: str
    # For weights that code draws at random: torch's draws differ in their last bits between CPUs.
    norm: float | None = None
    drawn_on: str | None = None

    def same_as(self, other: "Weights") -> bool:
        if self.drawn_on == other.drawn_on or self.norm is None or other.norm is None:
            return self.digest == other.digest
        return math.isclose(self.norm, other.norm, rel_tol=_SAME_NORM)


def weigh(case: Case, progress: Progress) -> Weights | None:
    """None where this machine does not hold the weights. Ask after the reference has fetched them."""
    name = "the weights' digest"
    with Worker(name, timeout=case.timeout, device=case.device, env=case.env, progress=progress) as worker:
        weights: Weights | None = worker.call(registry.WEIGHTS_DIGEST, case)
    return weights
