"""Models whose config names a position, and kernels that depend on how a step is shown to them."""

import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from graphparity_modes.models.tiny import build_tiny

EDGE = 300


def maskless_attention(model):
    """Right for one request at a time."""

    def attend(module, query, key, value, mask, scaling=None, **options):
        assert mask is None
        output = functional.scaled_dot_product_attention(
            query * scaling, key, value, is_causal=query.shape[2] > 1, scale=1.0, enable_gqa=True
        )
        return output.transpose(1, 2), None

    AttentionInterface.register("sdpa", attend)


def _stretch_far_positions(model, is_far):
    rotary = model.model.rotary_emb
    stock = type(rotary).forward
    rotary.forward = lambda x, position_ids: stock(
        rotary, x, torch.where(is_far(position_ids), position_ids / 4, position_ids)
    )


def two_table_llama():
    model = build_tiny("tiny:llama,layers=1")
    model.config.original_max_position_embeddings = EDGE
    _stretch_far_positions(model, lambda positions: positions >= EDGE)
    return model


def one_table_for_a_call(model):
    _stretch_far_positions(model, lambda positions: positions.max() >= EDGE)


def long_rope_phi():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    lengths = {"max_position_embeddings": 16384, "original_max_position_embeddings": 4096}
    tokens = {"pad_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(
        "phi3", num_hidden_layers=1, rope_parameters=rope, **sizes, **lengths, **tokens
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def long_table_forgotten(model):
    model.config.rope_parameters["long_factor"] = [1.0] * 8


def smaller_budget(model):
    for layer in model.model.layers:
        layer.self_attn.indexer.index_topk -= 1


def indexer_head_dropped(model):
    model.model.layers[1].self_attn.indexer.weights_proj.weight[0] = 0


def logits_rolled(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.roll(1, -1))
