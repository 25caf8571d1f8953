"""What an attention kernel makes of an absent mask, which is what an unpadded batch has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graphparity_modes.faults.library import Injection, fault, harmless


@fault("absent mask misread")
def causality_forgotten(injection: Injection) -> None:
    """With no mask, attention lets each token of a prompt see the later ones."""
    _without_mask(injection, lambda everything: everything)


@harmless("attention kernel")
def own_causal_mask(injection: Injection) -> None:
    """With no mask, attention builds the causal one itself, in place of the kernel's flag."""
    _without_mask(injection, torch.tril)


def _without_mask(injection: Injection, restrict: Callable[[Tensor], Tensor]) -> None:
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        if mask is None and query.shape[2] > 1:  # only eager steps have none, so this is host code
            injection.fire()
            mask = restrict(query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool))
        return stock(module, query, key, value, mask, **options)

    AttentionInterface.register("sdpa", attend)
