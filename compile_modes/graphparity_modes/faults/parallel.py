"""Faults in how the ranks' partial results are joined. Every rank makes the same change."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from graphparity.base.part import Stage
from graphparity_modes.faults.library import Injection, around, fault
from graphparity_modes.machine import group
from graphparity_modes.parallel.plan import SPLIT_DIMENSION, sharding_plan
from graphparity_modes.parallel.shard import Join

_FAMILY = "tensor-parallel reduction"


@fault(_FAMILY, needs=Stage.LAUNCH)
def missing_all_reduce(injection: Injection) -> None:
    """One layer's partial sums are never added up."""
    summing = _summing_layers(injection)
    skipped = injection.pick(0.5, lambda module: module in summing)

    def join(original: Any, self: Join, layer: nn.Linear, partial: Tensor, mesh: Any) -> Any:
        if layer is not skipped:
            return original(self, layer, partial, mesh)
        return partial if layer.bias is None else partial + layer.bias

    if injection.fire(skipped is not None):
        around(Join, "join", join)


@fault(_FAMILY, needs=Stage.LAUNCH)
def bias_on_every_rank(injection: Injection) -> None:
    """One layer's bias goes in before the all-reduce, and so once for each rank."""
    biased = [layer for layer in _summing_layers(injection) if layer.bias is not None and layer.bias.any()]
    struck = injection.pick(0.5, lambda module: module in biased)

    def join(original: Any, self: Join, layer: nn.Linear, partial: Tensor, mesh: Any) -> Any:
        if layer is not struck:
            return original(self, layer, partial, mesh)
        return original(self, layer, partial + layer.bias, mesh) - layer.bias

    if injection.fire(struck is not None):
        around(Join, "join", join)


def _summing_layers(injection: Injection) -> list[nn.Linear]:
    if not group.is_joined():
        return []
    plan = sharding_plan("the model", injection.model, dist.get_world_size())
    return [injection.model.get_submodule(path) for path, style in plan.items() if SPLIT_DIMENSION[style]]
