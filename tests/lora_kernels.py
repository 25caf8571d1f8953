"""Batched LoRA kernels, as a patch would install them."""

import torch

from graphparity_modes.lora import use_lora_kernel


def gathered(x, step, slots=None):
    slots = step.indices.clamp(min=0).long() if slots is None else slots
    update = torch.einsum("ti,tri,tor->to", x, step.lora_a[slots], step.lora_b[slots])
    return update * (step.indices >= 0)[:, None]


def install(model):
    use_lora_kernel(model, gathered)


def install_with_first_row_s_adapter(model):
    use_lora_kernel(
        model, lambda x, step: gathered(x, step, step.indices[:1].clamp(min=0).long().expand(len(x)))
    )
