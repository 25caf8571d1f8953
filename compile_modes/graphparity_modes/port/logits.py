"""What a port returns, as tensors of a known shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphparity.errors import UsageError


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    return torch.from_numpy(
        array if array.dtype.kind == "f" and array.flags.writeable else array.astype(np.float32)
    )


def as_logits(values: Any, positions: int, vocabulary: int) -> Tensor:
    """A batch of one, and a vocabulary that is padded at its end, are both usual."""
    try:
        logits = as_tensor(values)
    except (TypeError, ValueError):
        raise UsageError(f"the port returned a {type(values).__name__}; return an array of logits") from None
    logits = logits[0] if logits.ndim == 3 and len(logits) == 1 else logits
    if logits.ndim != 2 or len(logits) != positions or logits.shape[1] < vocabulary:
        raise UsageError(
            f"the port returned logits of shape {list(logits.shape)}; "
            f"return one row for each token, here {[positions, vocabulary]}"
        )
    return logits[:, :vocabulary]
