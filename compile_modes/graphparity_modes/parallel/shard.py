"""Splits a loaded model among the ranks. transformers' own styles cut the weights and join the outputs."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from graphparity.base.errors import UsageError
from graphparity_modes.machine import group
from graphparity_modes.machine.opaque import call_opaque
from graphparity_modes.models.experts import expert_blocks
from graphparity_modes.models.mapped import taken
from graphparity_modes.parallel.experts import can_split, split_experts
from graphparity_modes.parallel.plan import SPLIT_DIMENSION, sharding_plan
from graphparity_modes.quantization.schemes import is_quantized


def shard(model: Any, size: int, device: torch.device, experts_too: bool = False) -> dict[str, Any]:
    """Shard the model in place over the first `size` ranks, onto `device`. Returns evidence of that."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    plan = sharding_plan("the model", model, size)
    mesh = dist.device_mesh.DeviceMesh.from_group(group.first_ranks(size), device.type)
    whole = _weight_count(model)
    for path, name in plan.items():
        layer, style = model.get_submodule(path), copy.copy(ALL_PARALLEL_STYLES[name])
        for parameter, value in list(layer.named_parameters(recurse=False)):
            if is_quantized(value):
                mine = _quantized_slice(path, value, SPLIT_DIMENSION[name], size)
            else:
                style.shard_param(layer, parameter, mesh)
                # The styles compute on local tensors in any case.
                mine = taken(value, getattr(layer, parameter).to_local().contiguous(), device)
            setattr(layer, parameter, nn.Parameter(mine, requires_grad=False))
        if name != "colwise":  # whose output stays split
            style.transform_output_post_forward = Join(style.transform_output_post_forward)
        style.install_forward(layer, mesh)
    experts = [
        block.experts for block in expert_blocks(model) if experts_too and can_split(block.experts, size)
    ]
    for each in experts:
        split_experts(each, mesh, device)
    for weight in model.parameters():
        if not is_quantized(weight):
            weight.data = taken(weight, weight, device)
    model.to(device)
    return {
        "ranks": size,
        "backend": dist.get_backend(),
        "sharded_layers": len(plan) + len(experts),
        "share_of_weights_on_a_rank": round(_weight_count(model) / whole, 2),
    }


class Join:
    """The collective that turns one layer's partial outputs into the whole."""

    def __init__(self, collective: Any) -> None:
        self.collective = collective

    def __call__(self, layer: nn.Linear, partial: Tensor, mesh: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.join(layer, partial, mesh)
        # gloo finishes outside the dispatcher, where a capture would not see it.
        return call_opaque(self.join, layer, partial, mesh)

    def join(self, layer: nn.Linear, partial: Tensor, mesh: Any) -> Any:
        return self.collective(layer, partial, mesh)


def _quantized_slice(path: str, weight: Tensor, dimension: int, size: int) -> Tensor:
    """This rank's slice of a weight quantized whole, as in a checkpoint, so scales match the reference."""
    width, block = weight.shape[dimension], getattr(weight, "block_size", (1, 1))[dimension]
    if width % size or (block < width and width // size % block):
        raise UsageError(
            f"{size} ranks would cut {path} ({width} wide) inside a group of quantized weights; "
            "use another size or scheme"
        )
    mine = slice(group.rank() * width // size, (group.rank() + 1) * width // size)
    return (weight[:, mine] if dimension else weight[mine]).clone()


def _weight_count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
