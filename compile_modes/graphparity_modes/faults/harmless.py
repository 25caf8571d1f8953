"""Changes that move only the rounding. A check that fails on one of these raises a false alarm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphparity_modes.faults.library import Injection, around, harmless
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.models.layers import output_head, text_config


@harmless("batch shape")
def rows_alone(injection: Injection) -> None:
    """Each prompt is prefilled on its own, with no padding."""

    def prefill(original: Any, feeds: Sequence[Feed]) -> Any:
        injection.fire(len(feeds) > 1)
        logits, paths = zip(*(original([feed]) for feed in feeds), strict=True)
        return torch.cat(logits), paths[0]

    injection.with_executor(lambda executor: around(executor, "prefill", prefill))


@harmless("batch shape")
def rows_reversed(injection: Injection) -> None:
    """Every step runs its rows in the opposite order."""

    def run(original: Any, feeds: Sequence[Feed]) -> Any:
        injection.fire(len(feeds) > 1)
        logits, path = original(feeds[::-1])
        return logits.flip(0), path

    def change(executor: Executor) -> None:
        around(executor, "prefill", run)
        around(executor, "decode", run)

    injection.with_executor(change)


@harmless("attention kernel")
def unfused_attention(injection: Injection) -> None:
    """Attention is a matmul, a softmax and a matmul, in place of the fused kernel."""
    config = text_config(injection.model)
    # transformers 5.17's fused kernel drops the cap on scores, so there the two really are different models.
    if config._attn_implementation not in ("eager", None) and not getattr(
        config, "attn_logit_softcapping", None
    ):
        injection.model.set_attn_implementation("eager")
        injection.fire(config._attn_implementation == "eager")


@harmless("thread count")
def other_thread_count(injection: Injection) -> None:
    """Another number of threads divides the sums differently."""
    torch.set_num_threads(2 if torch.get_num_threads() == 1 else 1)
    injection.fire(injection.site.device.type == "cpu")


@harmless("matmul kernel")
def split_matmul(injection: Injection) -> None:
    """Matmuls add two partial sums in float32, as split-K kernels do."""

    def forward(linear: Any, values: Tensor) -> Tensor:
        halves = zip(values.float().chunk(2, -1), linear.weight.float().chunk(2, -1), strict=True)
        total = torch.stack([functional.linear(*half) for half in halves]).sum(0)
        return (total if linear.bias is None else total + linear.bias).to(values.dtype)

    for module in injection.model.modules():
        if injection.fire(type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter):
            module.forward = partial(forward, module)


@harmless("matmul kernel")
def wider_head(injection: Injection) -> None:
    """The logits stay in a wider dtype, so the result is nearer the truth than the reference's."""
    if (head := output_head(injection.model)) is None:
        return
    wide = torch.float64 if injection.dtype is torch.float32 else torch.float32

    def forward(values: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias.to(wide)
        return functional.linear(values.to(wide), head.weight.to(wide), bias).float()

    if injection.fire(type(head) is torch.nn.Linear and type(head.weight) is torch.nn.Parameter):
        head.forward = forward
