"""Splits a loaded model among the ranks. transformers' own styles cut the weights and join the outputs."""

import copy
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from graphparity.errors import UsageError
from graphparity.runner import RunSpec
from graphparity_modes.machine import group
from graphparity_modes.machine.storage import call_opaque
from graphparity_modes.models.checkpoint import taken
from graphparity_modes.models.experts import expert_blocks
from graphparity_modes.models.layers import require_transformers
from graphparity_modes.quantization import find_scheme, is_quantized

# transformers' styles for a linear layer, and the dimension of the weight that each one cuts.
SPLIT_DIMENSION = {
    "colwise": 0,
    "colwise_gather_output": 0,
    "colwise_rep": 0,
    "rowwise": 1,
    "rowwise_split_input": 1,
    "rowwise_rep": 1,
}
_BACKWARD_ONLY = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")

_ALIGNMENT = 8  # the grouped kernels want rows of whole 16 bytes


def sharding_plan(name: str, model: Any, size: int) -> dict[str, str]:
    """The style of each layer to split. Embeddings stay whole on every rank."""
    require_transformers(model, "tp")
    if getattr(model, "peft_config", None):
        raise UsageError(f"{name} has an adapter, which tp cannot split; merge it into its base first")
    rules = getattr(model, "tp_plan", None) or {}
    head = model.get_output_embeddings()
    tied = getattr(head, "weight", None) is model.get_input_embeddings().weight
    plan = {}
    for path, member in (*model.named_modules(), *model.named_parameters()):
        style = rules.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))
        if style is None or style in _BACKWARD_ONLY or isinstance(member, nn.Embedding):
            continue
        if isinstance(member, nn.Linear) and style in SPLIT_DIMENSION:
            # A tied head is there whole in any case, and a forward that was replaced cannot be split.
            if member is not head or not (tied or member.out_features % size or "forward" in vars(member)):
                plan[path] = style
        elif "experts" not in path.split("."):
            raise UsageError(f"{name} splits {path} as {style!r}, which tp cannot do; choose another model")
    if all(model.get_submodule(path) is head for path in plan):
        raise UsageError(f"{name} has no sharding plan (tp_plan) in transformers; choose a model that has")
    _require_whole_heads(name, model, size)
    return plan


def _require_whole_heads(name: str, model: Any, size: int) -> None:
    config = model.config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    if heads % size or shared % size:
        sizes = [str(count) for count in range(2, shared + 1) if heads % count == shared % count == 0]
        fix = f"use a size of {' or '.join(sizes)}" if sizes else "choose another model"
        raise UsageError(
            f"{name} has {heads} attention heads and {shared} key-value heads, "
            f"which {size} ranks cannot share evenly; {fix}"
        )


def require_shardable_quantization(spec: RunSpec) -> None:
    case, size = spec.case, spec.mode.processes
    if case.quantization is None or not find_scheme(case.quantization).dynamic:
        return
    # A side that is recorded alone may be compared with any other.
    if not case.modes or any(mode.processes != size for mode in (case.reference, *case.modes)):
        raise UsageError(
            f"with {case.quantization}, each rank scales its own slice of the activations, which makes "
            f"another model; use tp(size={size}) in the reference and in every mode, or quantize weights only"
        )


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
