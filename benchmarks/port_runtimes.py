"""Real runtimes as ports. In place of MODEL each loads the one in PORTED_DIR, which may hold a slip."""

import os
import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples" / "ports"))


def onnxruntime(model, dtype, device):
    from onnx_port import Engine

    return Engine(os.environ["PORTED_DIR"], dtype, device)


def ctranslate2(model, dtype, device, quantization=None):
    from ctranslate2_port import load

    return load(os.environ["PORTED_DIR"], dtype, device, quantization)


ctranslate2_int8 = partial(ctranslate2, quantization="int8")


def litgpt(model, dtype, device):
    import torch
    from litgpt.config import Config
    from litgpt.model import GPT
    from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama, copy_weights_qwen_2_5
    from transformers import AutoModelForCausalLM

    source = AutoModelForCausalLM.from_pretrained(os.environ["PORTED_DIR"], dtype=torch.float32)
    theirs, is_qwen = source.config, source.config.model_type == "qwen2"
    config = Config(
        block_size=theirs.max_position_embeddings,
        padded_vocab_size=theirs.vocab_size,
        n_layer=theirs.num_hidden_layers,
        n_head=theirs.num_attention_heads,
        n_query_groups=theirs.num_key_value_heads,
        n_embd=theirs.hidden_size,
        intermediate_size=theirs.intermediate_size,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        attn_bias=is_qwen,
        norm_class_name="RMSNorm",
        norm_eps=theirs.rms_norm_eps,
        mlp_class_name="LLaMAMLP" if theirs.hidden_act == "silu" else "GemmaMLP",
        gelu_approximate="tanh",
        rope_base=theirs.rope_parameters["rope_theta"],
        rope_condense_ratio=theirs.rope_parameters.get("factor", 1),
        sliding_window_size=getattr(theirs, "sliding_window", None),
    )
    weights, ported = {}, GPT(config)
    (copy_weights_qwen_2_5 if is_qwen else copy_weights_hf_llama)(config, {}, weights, source.state_dict())
    ported.load_state_dict(weights)
    for weight in ported.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    return lambda tokens: ported(torch.tensor([tokens]))
