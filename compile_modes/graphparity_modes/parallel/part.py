from dataclasses import dataclass
from typing import Any

from graphparity.errors import UsageError
from graphparity.mode import Part, Stage
from graphparity.runner import RunSpec
from graphparity_modes.inprocess.site import Site

MAX_RANKS = 64


@dataclass(frozen=True)
class TensorParallel(Part):
    """Tensor parallelism: one process a rank, with weights sharded by the model's own plan."""

    name = "tp"
    stage = Stage.LAUNCH
    _always_written = ("size",)
    example = "tp(size=2)"

    size: int = 2

    def __post_init__(self) -> None:
        if not 2 <= self.size <= MAX_RANKS:
            fix = "; one rank shards nothing, so leave tp out" if self.size == 1 else ""
            raise UsageError(f"tp.size must be from 2 to {MAX_RANKS}, not {self.size}{fix}")

    @property
    def processes(self) -> int:
        return self.size

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.machine.group import require_ranks
        from graphparity_modes.models.load import load_skeleton
        from graphparity_modes.parallel.shard import require_shardable_quantization, sharding_plan

        case = spec.case
        if model := load_skeleton(case.model, case.trust_remote_code):
            sharding_plan(case.model, model, self.size)
        require_shardable_quantization(spec)
        require_ranks(case.device, self.size)

    def apply(self, subject: Any, site: Site) -> Any:
        from graphparity_modes.inprocess.host import shards_as_it_loads
        from graphparity_modes.parallel.shard import shard

        experts_too = bool(site.spec and shards_as_it_loads(site.spec))  # a patch may have packed them
        site.counts(self).update(shard(subject, self.size, site.device, experts_too))
        return subject
