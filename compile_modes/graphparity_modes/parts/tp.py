from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphparity.errors import UsageError
from graphparity.mode import Part, Stage

if TYPE_CHECKING:
    from graphparity.runner import RunSpec
    from graphparity_modes.site import Site

MAX_RANKS = 64


@dataclass(frozen=True)
class TensorParallel(Part):
    """Tensor parallelism: one process a rank, with weights sharded by the model's own plan."""

    name = "tp"
    stage = Stage.LAUNCH
    example = "tp(size=2)"

    size: int = 2

    def __post_init__(self) -> None:
        if not 2 <= self.size <= MAX_RANKS:
            fix = "; one rank shards nothing, so leave tp out" if self.size == 1 else ""
            raise UsageError(f"tp.size must be from 2 to {MAX_RANKS}, not {self.size}{fix}")

    def __str__(self) -> str:
        return f"{self.name}(size={self.size})"

    @property
    def processes(self) -> int:
        return self.size

    def preflight(self, spec: "RunSpec") -> None:
        from graphparity_modes.models.load import load_skeleton
        from graphparity_modes.parallel.group import require_ranks
        from graphparity_modes.parallel.plan import require_shardable_quantization, sharding_plan

        case = spec.case
        if model := load_skeleton(case.model, case.trust_remote_code):
            sharding_plan(case.model, model, self.size)
        require_shardable_quantization(spec)
        require_ranks(case.device, self.size)

    def apply(self, subject: Any, site: "Site") -> Any:
        from graphparity_modes.parallel.agreement import agreed, counted
        from graphparity_modes.parallel.shard import shard

        site.inside_capture.append(lambda step: counted(self, step, site))
        site.outside_capture.append(lambda step: agreed(self, step, site))
        site.counts(self).update(shard(subject, self.size, site.device))
        return subject
