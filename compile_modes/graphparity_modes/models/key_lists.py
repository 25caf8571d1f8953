"""An indexer's choice as a short list. Just past a budget of thousands, it skips only a few keys.

A list as long as the budget names the chosen keys. A shorter one names the skipped keys, and then the last
that was chosen.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphparity.base.routes import END_OF_KEYS

LONGEST_LIST = 128


def list_length(budget: int, positions: int) -> int:
    """The longest list that a request of so many positions can need."""
    return max(1, min(budget, positions - budget + 1))


def as_lists(keys: NDArray[np.int32], length: int) -> NDArray[np.int32] | None:
    """From [tokens, budget], negative for no key, to [tokens, length]. None if a list would not fit."""
    budget, last = keys.shape[1], keys.max(axis=1, keepdims=True)
    every = np.arange(max(int(last.max()) + 1, length))
    chosen = np.zeros((len(keys), len(every) + 1), dtype=bool)
    np.put_along_axis(chosen, np.maximum(keys, -1), True, axis=1)
    skipped = (~chosen[:, :-1] & (every < last)) | (every == last)
    is_short = skipped.sum(axis=1, keepdims=True) < budget
    listed = np.where(is_short, skipped, chosen[:, :-1])
    lacks_keys = ~is_short[:, 0] & (listed.sum(axis=1) < budget) & (last[:, 0] >= 0)
    if lacks_keys.any() or listed.sum(axis=1).max() >= length or len(every) >= END_OF_KEYS:
        return None
    return np.sort(np.where(listed, every, END_OF_KEYS))[:, :length].astype(np.int32)


def as_mask(lists: Tensor, budget: int, width: int) -> Tensor:
    """Which of `width` keys each token chose."""
    real, every = lists < END_OF_KEYS, torch.arange(width, device=lists.device)
    listed = lists.new_zeros((len(lists), width + 1), dtype=torch.bool)
    listed = listed.scatter_(1, lists.clamp(max=width), True)[:, :-1]
    last = lists.masked_fill(~real, -1).amax(1, keepdim=True)
    return torch.where(
        real.sum(1, keepdim=True) == budget, listed, (~listed & (every < last)) | (every == last)
    )
