"""`tiny:ARCH`: a real transformers class, built small, offline, with seeded weights."""

import re
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from graphparity.base.registry import TINY_PREFIX
from graphparity.errors import UsageError, first_line, unknown
from graphparity_modes.models.image_forms import SEEING
from graphparity_modes.models.seeded import fill_weights, roughen
from graphparity_modes.models.towers import build_with_tower, with_tower

LAYERS = 3
VOCABULARY = 264  # every byte and a few more: off the usual block sizes, yet divisible among 2, 3 or 4 ranks
POSITIONS = 2048
WINDOW = 32
_HIDDEN, _HEADS, _HEAD_SIZE, _FEED_FORWARD = 64, 4, 16, 128

_SMALL: dict[Any, str] = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    POSITIONS: "max_position_embeddings n_positions max_seq_len",
    _HIDDEN: "hidden_size n_embd d_model word_embed_proj_dim embed_dim embedding_size",
    _FEED_FORWARD: "intermediate_size n_inner ffn_dim ffn_hidden_size dff intermediate_size_mlp mamba_d_ssm",
    _HEADS: "num_attention_heads n_head n_heads num_heads attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k linear_num_key_heads",
    _HEAD_SIZE: "head_dim v_head_dim qk_nope_head_dim kv_channels linear_key_head_dim linear_value_head_dim "
    "mamba_d_head mamba_chunk_size chunk_size query_pre_attn_scalar global_head_dim "
    "hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim mamba_d_state state_size mamba_n_heads",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "q_lora_rank",
    1: "n_group topk_group n_shared_experts first_k_dense_replace mamba_n_groups n_groups",
    0: "pad_token_id num_kv_shared_layers",
    None: "bos_token_id eos_token_id",
}
_LAYER_FIELDS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_WINDOW_FIELDS = ("sliding_window", "attention_chunk_size", "window_size")
_LATENT = {"num_key_value_heads": _HEADS, "head_dim": 8}
_WITH_LATENTS = ("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "sarvam_mla", "youtu")
_ENCODERS_BY_DEFAULT = (
    "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert roberta "
    "roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl"
)
# With few heads, many keys would score exactly 0, and any of them could rightly be chosen.
_INDEX_BUDGET, _INDEX_HEADS = 24, 32
_INDEXER = {"index_topk": _INDEX_BUDGET, "index_n_heads": _INDEX_HEADS, "index_head_dim": _HEAD_SIZE}
_ENDS = {"bos_token_id": 1, "eos_token_id": 2}  # for configs that refuse None
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_EAR = dict.fromkeys(
    ("num_blocks", "ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 16
)

_MAX_WEIGHTS = 20_000_000


def _particular(architecture: str, layers: int) -> dict[str, Any]:
    """Per-architecture config overrides, mostly to fit each kind of layer into so few layers."""

    def alternating(first: str, second: str) -> list[str]:
        return [second if layer % 2 else first for layer in range(layers)]

    windowed = {"layer_types": alternating("sliding_attention", "full_attention")}
    gated = {"layer_types": alternating("linear_attention", "full_attention")}
    delta = {"linear_head_dim": _HEAD_SIZE, "linear_num_heads": _HEADS, "num_experts_per_token": 2, **gated}
    decoder = {"decoder_layers": layers, "decoder_attention_heads": _HEADS, "decoder_ffn_dim": _FEED_FORWARD}
    sections = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    pooled = {
        "layer_types": alternating("linear_attention", "indexed_attention"),
        "indexer_budget": _INDEX_BUDGET,
        "indexer_n_heads": _INDEX_HEADS,
        "indexer_head_dim": _HEAD_SIZE,
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 4,
    }
    table: dict[str, dict[str, Any]] = {
        **dict.fromkeys(_WITH_LATENTS, _LATENT),
        **{name: {"is_decoder": True} for name in _ENCODERS_BY_DEFAULT.split()},
        **dict.fromkeys(("axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4"), _LATENT | _INDEXER),
        **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"), pooled),
        **dict.fromkeys(("blenderbot", "plbart", "whisper"), decoder),
        **{name: {"unpadded_vocab_size": VOCABULARY} for name in ("inkling2_text", "inkling2_loop_text")},
        "bailing_hybrid": {"num_expert_group": 1, **_LATENT, **delta},
        "bamba": {"attn_layer_indices": [1]},
        "cohere": {"logit_scale": 1.0},
        "cohere2": {"logit_scale": 1.0, **windowed},
        "cohere_compass_text": {"logit_scale": 1.0, "rope_parameters": {"full_attention": sections}},
        "cwm": _ENDS | windowed,
        "dbrx": {
            "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
            "ffn_config": {"hidden_size": _HIDDEN, "ffn_hidden_size": _FEED_FORWARD, "moe_top_k": 2},
        },
        "deepseek_v4": {
            **_INDEXER,
            "index_topk": _INDEX_BUDGET // 4,
            "layer_types": alternating("compressed_sparse_attention", "heavily_compressed_attention"),
            "mlp_layer_types": alternating("moe", "hash_moe"),
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
            "num_key_value_heads": 1,
            "o_groups": 2,
            "o_lora_rank": 32,
        },
        "gemma2": {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 12.0},  # low enough to bite
        "gemma3_text": windowed,
        "gpt_neo": {"attention_types": [[alternating("global", "local"), 1]]},
        "granitemoehybrid": gated,
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        "kimi_linear": _LATENT | delta,
        "lfm2": {"layer_types": alternating("conv", "full_attention")},
        "lfm2_moe": {"layer_types": alternating("conv", "full_attention"), "num_dense_layers": 1},
        "longcat_flash": {"moe_topk": 2, "zero_expert_num": 2, "expert_ffn_hidden_size": 32, **_LATENT},
        "mamba2": {"num_heads": 8},
        "minimax": {"block_size": _HEAD_SIZE},
        "modernbert-decoder": dict.fromkeys(
            ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1
        ),
        "olmo3": windowed,
        "phi4_multimodal": {"vision_config": _TOWER, "audio_config": _TOWER | _EAR},
        **{name: {"rope_parameters": sections} for name in ("qwen2_vl_text", "qwen2_5_vl_text")},
        "qwen3_5_text": gated,
        "qwen3_next": gated,
        "xmod": {"is_decoder": True, "default_language": "en_XX"},
        "zamba2": {"layers_block_type": alternating("linear_attention", "hybrid")},
        "zaya": {"num_experts_per_tok": 1},
    }
    return table.get(architecture, {})


def tiny_config(architecture: str, layers: int) -> Any:
    """A type that also sees or hears is built as its text model."""
    kind = transformers.CONFIG_MAPPING[architecture]
    if "text_config" in kind.sub_configs and (text := kind().text_config.model_type) in CAUSAL_TYPES:
        return tiny_config(text, layers)
    if architecture == "emu3":  # whose text config is no type of its own
        text_kind = kind.sub_configs["text_config"]
        return kind(text_config=text_kind(**_shrunk_fields(text_kind, layers) | _ENDS))
    return kind(**_shrunk_fields(kind, layers) | _particular(architecture, layers))


def _shrunk_fields(kind: Any, layers: int) -> dict[str, Any]:
    defaults = kind().to_dict()
    small = {name: value for value, names in _SMALL.items() for name in names.split()}
    small |= dict.fromkeys(_LAYER_FIELDS, layers)
    small |= {name: WINDOW for name in _WINDOW_FIELDS if defaults.get(name)}
    fields = {name: value for name, value in small.items() if name in defaults and _is_settable(kind, name)}
    # The head is untied, since with a tied one each token would mostly predict itself.
    return fields | {"tie_word_embeddings": False}


def _is_settable(kind: Any, name: str) -> bool:
    return not isinstance(getattr(kind, name, None), property)


def build_tiny(name: str) -> Any:
    """`tiny:llama`, or `tiny:llama,layers=2,seed=1`. Fewer layers of one seed make a related draft model."""
    architecture, *settings = name.removeprefix(TINY_PREFIX).split(",")
    if architecture not in CAUSAL_TYPES and architecture not in SEEING:
        close = unknown("tiny model", architecture, [*CAUSAL_TYPES, *SEEING])
        fallback = f"unknown tiny model {architecture!r}; name a transformers model type, as in tiny:llama"
        raise close if "did you mean" in str(close) else UsageError(fallback)
    options = {"layers": LAYERS, "seed": 0, "harsh": 0}
    for setting in settings:
        if not (match := re.fullmatch(r"(layers|seed|harsh)=(\d{1,9})", setting.strip())):
            raise UsageError(f"unknown setting {setting!r} in {name}; write layers=N, seed=N or harsh=1")
        options[match[1]] = int(match[2])
    if not 1 <= options["layers"] <= 64:
        raise UsageError(f"{name}: layers must be from 1 to 64")
    try:
        if architecture not in CAUSAL_TYPES:
            whole = transformers.CONFIG_MAPPING[architecture]()
            text = tiny_config(whole.text_config.model_type, options["layers"])
            model = build_with_tower(with_tower(whole, text), options["seed"])
        else:
            model = _build_causal(tiny_config(architecture, options["layers"]), options["seed"])
    except Exception as error:
        raise UsageError(
            f"{architecture} cannot be built small ({first_line(error)}); use package.module:factory"
        ) from None
    if options["harsh"]:
        roughen(model)
    return model


def _build_causal(config: Any, seed: int) -> Any:
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MAX_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    fill_weights(model := transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), seed)
    return model
