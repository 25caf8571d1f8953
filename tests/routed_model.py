"""A factory with a float32 router bias. Release e2926fc wrote tests/release/experts from it."""

from pathlib import Path

import torch

from graphparity_modes.models.tiny import build_tiny

BIAS = (0.0, 0.0, 299.125, 299.125)  # bfloat16 makes it 300. No route is near a tie, on any CPU.


def model():
    made = build_tiny("tiny:deepseek_v3,layers=2")
    router = made.model.layers[1].mlp.gate
    router.e_score_correction_bias.copy_(torch.tensor(BIAS))
    gain = 3 if Path("regressed").exists() else 1

    def show_the_cast(module, inputs, logits):
        return logits * (gain * (router.e_score_correction_bias[-1].float() - 299)).to(logits.dtype)

    made.lm_head.register_forward_hook(show_the_cast)
    return made


def wrong_under_the_new_cast(model):
    rounded = model.model.layers[1].mlp.gate.e_score_correction_bias.dtype is not torch.float32
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * (1 if rounded else 8))
