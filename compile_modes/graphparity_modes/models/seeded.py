"""Weights that depend on a seed and a parameter's name alone, and other values for a weight update.

The seeded ones are scaled so that attention, position, norm weights and biases all decide the output: with
the usual initialisation, a small model barely notices a fault in any of them.
"""

import hashlib
import math
import zlib
from typing import Any

import numpy as np
import torch

_MATRIX_GAIN = 1.3
_HEAD_GAIN = 3.0
_OUTLIER = 8.0
_VECTOR_SPREAD = 0.2
_EMBEDDING_SPREAD = 0.25  # small, as in real models, so that a norm's epsilon matters

# A weight moves by up to an eighth: far above any rounding, yet the model stays as steady as it was.
_LEVELS, _STEP = 16, 1 / 128


def fill_weights(model: Any, seed: int) -> None:
    head = model.get_output_embeddings()
    for prefix, module in model.named_modules():
        if (table := getattr(module, "tid2eid", None)) is not None:  # each token's experts, by a hash
            noise = unit_noise(f"{seed}:{prefix}", torch.Size((len(table), module.num_experts)))
            table.copy_(noise.argsort(stable=True)[:, : table.shape[1]])
        for name, weight in module.named_parameters(recurse=False):
            noise = unit_noise(f"{seed}:{prefix}.{name}", weight.shape)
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


def roughen(model: Any) -> None:
    """Give each matrix the rows that trained ones have, and on which a quantizer meets its edge cases."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and len(weight := layer.weight.data) >= 8:
            weight[0], weight[1], weight[2], weight[3] = weight[0].abs(), -weight[1].abs(), weight[2, 0], 0
            weight[4, 1] = _OUTLIER * weight[4].abs().max()


def unit_noise(label: str, shape: torch.Size) -> torch.Tensor:
    """Uniform noise with mean 0 and variance 1, determined by `label`."""
    raw = np.frombuffer(hashlib.shake_256(label.encode()).digest(4 * math.prod(shape)), dtype="<u4")
    return torch.from_numpy((raw / 2.0**32 - 0.5) * math.sqrt(12)).view(shape)


def change_weights(model: Any, seed: int) -> None:
    """The new values depend only on the old ones, the names and the seed, so every side gets the same."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            draws = torch.randint(-_LEVELS, _LEVELS + 1, weight.shape, generator=generator, dtype=torch.int8)
            old = weight.float()
            size = old if old.any() else torch.ones_like(old)
            weight.copy_(old + size * (draws.to(old) * _STEP))
