"""Harmless changes to the reference. Their effect is the noise where activations are quantized.

There a last bit can carry an activation over a rounding edge, and the next layers amplify that. No oracle
can follow, since it would round differently itself.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.base.workload import Workload

NUDGE = "a last-bit nudge of the embeddings"
SPLIT = "batches cut in two"
VARIANTS = (NUDGE, SPLIT)


def nudge_embeddings(model: Any) -> None:
    """Moves each value up or down by half precision's last bit.

    float32's own last bit crosses an edge in only a few steps of a small model. A short run would then
    often measure no noise at all, and the one crossing in the candidate would be a false alarm.
    """
    generator = torch.Generator().manual_seed(0)

    def nudge(module: Any, arguments: Any, embedded: Tensor) -> Tensor:
        bit = max(torch.finfo(embedded.dtype).eps, torch.finfo(torch.float16).eps)
        return (embedded.float() * (1 + bit * signs)).to(embedded.dtype)

    embeddings = model.get_input_embeddings()
    signs = torch.randint(2, embeddings.weight.shape[1:], generator=generator) * 2.0 - 1
    signs = signs.to(embeddings.weight.device)
    embeddings.register_forward_hook(nudge)


def split_batches(workload: Workload) -> Workload:
    """Cut each batch in two, keeping the request order, so that kernels see other shapes and padding."""
    halves = []
    for batch in workload.batches:
        middle = len(batch.requests) // 2
        halves += [
            replace(batch, requests=r) for r in (batch.requests[:middle], batch.requests[middle:]) if r
        ]
    return Workload(tuple(halves))
