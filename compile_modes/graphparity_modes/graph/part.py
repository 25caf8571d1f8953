from dataclasses import dataclass, field
from typing import Any

from graphparity.errors import UsageError
from graphparity.mode import Part, Stage, Traits
from graphparity.runner import RunSpec
from graphparity_modes.inprocess.site import Site, TensorFunction

DEFAULT_SIZES = (1, 2, 4, 8)
MAX_SIZE = 2048


@dataclass(frozen=True)
class Graph(Part):
    """Decode is captured once for each batch-size bucket, then padded and replayed."""

    name = "graph"
    stage = Stage.CAPTURE
    hunted = ("sizes=[3]", "sizes=[1,16]")
    example = "graph(sizes=[1,2,4,8])"

    sizes: tuple[int, ...] | None = field(default=None, compare=False)
    buckets: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        if self.sizes is not None:
            if not self.sizes or not 1 <= min(self.sizes) <= max(self.sizes) <= MAX_SIZE:
                raise UsageError(f"graph.sizes must list batch sizes from 1 to {MAX_SIZE}, such as [1,2,4]")
            object.__setattr__(self, "sizes", tuple(sorted(set(self.sizes))))
        object.__setattr__(self, "buckets", self.sizes or DEFAULT_SIZES)

    def arguments(self) -> dict[str, Any]:
        return {} if self.buckets == DEFAULT_SIZES else super().arguments()

    @property
    def traits(self) -> Traits:
        return Traits(buckets=self.buckets)

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.graph.recorders import recorder_for

        recorder_for(spec.case.device)

    def apply(self, subject: TensorFunction, site: Site) -> TensorFunction:
        from graphparity_modes.graph.buckets import BucketedGraphs

        return BucketedGraphs(self, subject, site)
