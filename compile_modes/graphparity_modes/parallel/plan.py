"""Which layers are split and how: the model's own `tp_plan`, checked against the number of ranks."""

import re
from typing import Any

from torch import nn

from graphparity.base.errors import UsageError
from graphparity.base.runner import RunSpec
from graphparity_modes.models.layers import require_transformers
from graphparity_modes.quantization.schemes import find_scheme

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
