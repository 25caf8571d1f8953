"""Splits transformers' fused experts among the ranks: each keeps a slice of every expert's inner width."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from graphparity_modes.machine.opaque import call_opaque
from graphparity_modes.models.mapped import taken

_ALIGNMENT = 8  # the grouped kernels want rows of whole 16 bytes


def can_split(experts: Any, size: int) -> bool:
    """Whether they have the usual layout: [experts, gate and up, hidden] and [experts, hidden, inner]."""
    plain = {name for name, _ in experts.named_parameters()} == {"gate_up_proj", "down_proj"}
    if not (plain and getattr(experts, "is_concatenated", False)) or experts.is_transposed:
        return False
    return not (
        experts.down_proj.shape[2] % (size * _ALIGNMENT) or getattr(experts, "has_post_expert_norm", 0)
    )


def split_experts(experts: Any, mesh: Any, device: torch.device) -> None:
    def summed(partial: Tensor) -> Any:
        return DTensor.from_local(partial, mesh, [Partial()], run_check=False).full_tensor()

    def join(module: nn.Module, arguments: Any, partial: Tensor) -> Any:
        return summed(partial) if torch.compiler.is_compiling() else call_opaque(summed, partial)

    for name, along, parts in (("gate_up_proj", 1, 2), ("down_proj", 2, 1)):
        weight = getattr(experts, name)
        mine = [part.chunk(mesh.size(), along)[dist.get_rank()] for part in weight.chunk(parts, along)]
        setattr(experts, name, nn.Parameter(taken(weight, torch.cat(mine, along), device), False))
    experts.register_forward_hook(join)
