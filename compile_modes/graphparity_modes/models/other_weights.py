"""Other values for a model's weights, as a training step would leave them."""

import zlib
from typing import Any

import torch

# A weight moves by up to an eighth: far above any rounding, yet the model stays as steady as it was.
_LEVELS, _STEP = 16, 1 / 128


def change_weights(model: Any, seed: int) -> None:
    """The new values depend only on the old ones, the names and the seed, so every side gets the same."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            draws = torch.randint(-_LEVELS, _LEVELS + 1, weight.shape, generator=generator, dtype=torch.int8)
            old = weight.float()
            size = old if old.any() else torch.ones_like(old)
            weight.copy_(old + size * (draws.to(old) * _STEP))
