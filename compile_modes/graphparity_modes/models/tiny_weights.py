"""Weights that depend on a seed and a parameter's name alone, so on no version of any library.

They are scaled so that attention, position, norm weights and biases all decide the output: with the usual
initialisation, a small model barely notices a fault in any of them.
"""

import hashlib
import math
from typing import Any

import numpy as np
import torch

_MATRIX_GAIN = 1.3
_HEAD_GAIN = 3.0
_VECTOR_SPREAD = 0.2
_EMBEDDING_SPREAD = 0.25  # small, as in real models, so that a norm's epsilon matters


def fill_weights(model: Any, seed: int) -> None:
    head = model.get_output_embeddings()
    for prefix, module in model.named_modules():
        if (table := getattr(module, "tid2eid", None)) is not None:  # each token's experts, by a hash
            noise = _unit_noise(f"{seed}:{prefix}", torch.Size((len(table), module.num_experts)))
            table.copy_(noise.argsort(stable=True)[:, : table.shape[1]])
        for name, weight in module.named_parameters(recurse=False):
            noise = _unit_noise(f"{seed}:{prefix}.{name}", weight.shape)
            if weight.ndim < 2 or "norm" in type(module).__name__.lower():
                # Some norms multiply by the weight, and others by one plus the weight.
                centre = 1.0 if bool((weight == 1).all()) else 0.0
                values = centre + _VECTOR_SPREAD * noise
            elif isinstance(module, torch.nn.Embedding):
                values = _EMBEDDING_SPREAD * noise / float(getattr(module, "embed_scale", 1.0))
            else:
                transposed = type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
                gain = _HEAD_GAIN if module is head else _MATRIX_GAIN
                values = noise * (gain / math.sqrt(weight.shape[-2 if transposed else -1]))
            weight.data.copy_(values)


def _unit_noise(label: str, shape: torch.Size) -> torch.Tensor:
    """Uniform noise with mean 0 and variance 1, determined by `label`."""
    raw = np.frombuffer(hashlib.shake_256(label.encode()).digest(4 * math.prod(shape)), dtype="<u4")
    return torch.from_numpy((raw / 2.0**32 - 0.5) * math.sqrt(12)).view(shape)
