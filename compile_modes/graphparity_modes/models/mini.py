"""`mini:MODEL`: MODEL's own architecture, shrunk, with seeded weights. Only its config is read.

Golden files hold the weights that follow from these sizes, so a rule here must not change for a model that it
already builds.
"""

import math
from pathlib import Path
from typing import Any

import torch
import transformers

from graphparity.base.registry import MINI_PREFIX, TINY_PREFIX
from graphparity.errors import UsageError, first_line
from graphparity_modes.models.checkpoint import load_config
from graphparity_modes.models.hub import as_transformers
from graphparity_modes.models.image_forms import SEEING
from graphparity_modes.models.layers import decoder_layers, text_config
from graphparity_modes.models.seeded import fill_weights
from graphparity_modes.models.tiny import LAYERS, VOCABULARY, build_tiny
from graphparity_modes.models.towers import build_with_tower, with_tower

ConfigFields = dict[str, Any]

_HIDDEN, _HEADS, _SHARED_HEADS, _EXPERTS = 256, 4, 2, 8
_AT_MOST = {
    512: "intermediate_size n_inner ffn_dim ffn_hidden_size dff intermediate_size_mlp "
    "dense_intermediate_size",
    128: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    256: "q_lora_rank o_lora_rank",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    0: "num_nextn_predict_layers mtp_num_hidden_layers num_mtp_modules",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_A_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_LAYER_NUMBERS = ("attn_layer_indices", "full_attn_idxs", "mlp_only_layers", "moe_layers")

_WITH_TOWER = ",vision"
_MAX_WEIGHTS = 200_000_000


def shrunk(config: Any, trust_remote_code: bool) -> Any:
    fields = {
        name: value
        for name, value in config.to_dict().items()
        if name not in ("quantization_config", "architectures", "_name_or_path", "dtype")
    }
    fields |= {name: None for name in fields if name.endswith("_token_id")}
    fields |= {
        name: min(fields[name], most)
        for most, names in _AT_MOST.items()
        for name in names.split()
        if type(fields.get(name)) is int
    }
    # The head is untied, since with a tied one each token would mostly predict itself.
    fields |= _width(config, fields) | _experts(fields) | {"tie_word_embeddings": False}
    with torch.device("meta"):
        deep = transformers.AutoModelForCausalLM.from_config(
            type(config).from_dict(dict(fields)), trust_remote_code=trust_remote_code
        )
    return type(config).from_dict(fields | _depth(config, fields, list(decoder_layers(deep).values())))


def _spelled(config: Any, name: str) -> str:
    """GPT-2, for one, stores `hidden_size` as `n_embd`."""
    return str(config.attribute_map.get(name, name))


def _width(config: Any, fields: ConfigFields) -> ConfigFields:
    """Fewer heads of the same size, with as many for each key-value head."""
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", None)
    small: ConfigFields = {"hidden_size": min(hidden, _HIDDEN)}
    if heads:
        shared = fields.get("num_key_value_heads") or heads
        fewer = min(shared, _HEADS if shared == heads else _SHARED_HEADS)
        small["num_attention_heads"] = count = heads // shared * fewer
        small |= {"num_key_value_heads": fewer} if fields.get("num_key_value_heads") else {}
        sized_apart = fields.get("head_dim") or fields.get("v_head_dim")
        small["hidden_size"] = (
            min(hidden, math.lcm(_HIDDEN, count)) if sized_apart else hidden // heads * count
        )
    if keys := fields.get("linear_num_key_heads"):
        small["linear_num_key_heads"] = fewer = min(keys, _SHARED_HEADS)
        small["linear_num_value_heads"] = fields["linear_num_value_heads"] // keys * fewer
    for name in ("mamba_n_heads", "mamba_d_ssm", "word_embed_proj_dim"):  # these follow the width
        if type(fields.get(name)) is int:
            small[name] = max(1, fields[name] * small["hidden_size"] // hidden)
    return {_spelled(config, name): value for name, value in small.items()}


def _experts(fields: ConfigFields) -> ConfigFields:
    """As many groups and as many experts a token, with at least twice that many to choose from."""
    chosen = next((fields[name] for name in _EXPERTS_A_TOKEN if type(fields.get(name)) is int), 1)
    groups, open_groups = fields.get("n_group") or 1, fields.get("topk_group") or 1
    needed = max(_EXPERTS, groups * max(2, math.ceil(2 * chosen / min(open_groups, groups))))
    return {name: min(fields[name], needed) for name in _EXPERT_COUNTS if type(fields.get(name)) is int}


def _depth(config: Any, fields: ConfigFields, layers: list[torch.nn.Module]) -> ConfigFields:
    """The first layers, up to the last that is of a new kind. So rules that count layers still hold."""
    by_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list) and len(value) >= len(layers) and name not in _LAYER_NUMBERS
    }
    overrides = {int(at): each for at, each in (fields.get("per_layer_config") or {}).items()}
    kinds = [
        repr([list(map(type, layer.modules())), [each[at] for each in by_layer.values()], overrides.get(at)])
        for at, layer in enumerate(layers)
    ]
    depth = min(len(layers), max(LAYERS, *(kinds.index(kind) + 1 for kind in kinds)))
    small: ConfigFields = {name: value[:depth] for name, value in by_layer.items()}
    small |= {name: [at for at in fields[name] if at < depth] for name in _LAYER_NUMBERS if fields.get(name)}
    if overrides:
        small["per_layer_config"] = {at: each for at, each in overrides.items() if at < depth}
    if fields.get("num_kv_shared_layers"):  # they are the last ones
        small["num_kv_shared_layers"] = max(0, depth - (len(layers) - fields["num_kv_shared_layers"]))
    return small | {_spelled(config, "num_hidden_layers"): depth}


def mini_config(name: str, trust_remote_code: bool) -> Any:
    source = name.removeprefix(MINI_PREFIX).removesuffix(_WITH_TOWER)
    whole = load_config(source, trust_remote_code)
    config = whole.get_text_config(decoder=True)
    if name.endswith(_WITH_TOWER) and whole.model_type not in SEEING:
        raise UsageError(f"a vision tower can be shrunk only for {', '.join(SEEING)}; remove {_WITH_TOWER!r}")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise UsageError(
            f"transformers has no causal LM for the text model of {source} alone, so it cannot be shrunk; "
            "check the whole checkpoint"
        )
    try:
        small = shrunk(config, trust_remote_code)
        with torch.device("meta"):
            size = _built(small, trust_remote_code).num_parameters()
        if size > _MAX_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    except Exception as error:  # a config's own code may raise anything
        raise UsageError(
            f"{source} cannot be shrunk ({first_line(error)[:160]}); use package.module:factory"
        ) from None
    return with_tower(whole, small) if name.endswith(_WITH_TOWER) else small


def build_mini(name: str, trust_remote_code: bool) -> Any:
    if name.endswith(_WITH_TOWER):
        return build_with_tower(mini_config(name, trust_remote_code), seed=0)
    model = _built(mini_config(name, trust_remote_code), trust_remote_code)
    fill_weights(model, seed=0)
    return model


def save_mini(source: str, folder: Path, trust_remote_code: bool) -> str:
    """Write it as a checkpoint, with a tokenizer that gives the same ids. Returns what it is, in words."""
    transformers.logging.disable_progress_bar()
    model = build_tiny(source) if source.startswith(TINY_PREFIX) else build_mini(source, trust_remote_code)
    try:
        model.save_pretrained(folder)
        as_transformers(text_config(model).vocab_size).save_pretrained(folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be written ({error.strerror}); name another folder") from None
    layers = text_config(model).num_hidden_layers
    return f"{type(model).__name__} with {layers} layers and {model.num_parameters():,} weights"


def _built(config: Any, trust_remote_code: bool) -> Any:
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
