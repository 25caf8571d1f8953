"""Changes that move only the rounding. A check that fails on one of these raises a false alarm."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphparity_modes.faults.library import Injection, around, harmless
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.machine.devices import has_float64
from graphparity_modes.models.layers import input_embeddings, output_head, text_config

# From queries, keys, values, a float32 mask to add and the scale, to the output.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

_HIDDEN = -1e30
_KEY_RANGES = 3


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

    is_plain = type(head) is torch.nn.Linear and type(head.weight) is torch.nn.Parameter
    if injection.fire(is_plain and (wide is torch.float32 or has_float64(head.weight.device))):
        head.forward = forward


@harmless("attention kernel")
def split_keys(injection: Injection) -> None:
    """Attention runs over three ranges of keys, whose rounded outputs are merged by their log-sums."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        scores = (query.float() @ key.float().mT * scale + mask).chunk(_KEY_RANGES, -1)
        values = value.chunk(_KEY_RANGES, -2)
        outputs = [_weighted(part.softmax(-1), own) for part, own in zip(scores, values, strict=True)]
        shares = torch.stack([part.logsumexp(-1, keepdim=True) for part in scores]).softmax(0)
        return (torch.stack(outputs).to(value.dtype) * shares).sum(0)

    _use_attention(injection, attend)


@harmless("attention kernel")
def base_2_softmax(injection: Injection) -> None:
    """The softmax uses powers of 2, and divides by their sum only after the values are weighted."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        scores = (query.float() @ key.float().mT * scale + mask) * math.log2(math.e)
        powers = (scores - scores.amax(-1, keepdim=True)).exp2()
        return _weighted(powers, value) / powers.sum(-1, keepdim=True)

    _use_attention(injection, attend)


@harmless("attention kernel")
def prescaled_query(injection: Injection) -> None:
    """The query is multiplied by the scale and by log2(e), and rounded, before it meets the keys."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        scaled = query * (scale * math.log2(math.e))
        return _weighted((scaled.float() @ key.float().mT * math.log(2) + mask).softmax(-1), value)

    _use_attention(injection, attend)


@harmless("norm kernel")
def fused_norms(injection: Injection) -> None:
    """Each norm applies its weight in float32, and rounds once."""
    for norm in _norms(injection):
        _compute_wide(norm, injection.dtype)
    injection.fire(_norms(injection) and injection.dtype is not torch.float32)


@harmless("norm kernel")
def float32_residual(injection: Injection) -> None:
    """The residual stream stays in float32 from layer to layer, and only what the norms give is rounded."""
    width, dtype = input_embeddings(injection.model).weight.shape[1], injection.dtype
    norms = [norm for norm in _norms(injection) if norm.weight.shape == (width,)]
    for norm in norms:
        _compute_wide(norm, dtype)
    if injection.fire(norms and dtype is not torch.float32):
        injection.layers[0].register_forward_pre_hook(lambda layer, inputs: (inputs[0].float(), *inputs[1:]))


def _norms(injection: Injection) -> list[Any]:
    named = (module for module in injection.model.modules() if type(module).__name__.endswith("Norm"))
    return [norm for norm in named if getattr(norm, "weight", None) is not None]


def _compute_wide(norm: torch.nn.Module, dtype: torch.dtype) -> None:
    def forward(stock: Callable[..., Tensor], hidden: Tensor, *others: Any, **named: Any) -> Tensor:
        return stock(hidden.float(), *others, **named).to(dtype)

    norm.float().forward = partial(forward, norm.forward)


def _weighted(weights: Tensor, value: Tensor) -> Tensor:
    """The weights are rounded to the values' dtype, and their products add up in float32."""
    return weights.to(value.dtype).float() @ value.float()


def _use_attention(injection: Injection, attend: Attend) -> None:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        if attn_mask is None:
            attn_mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool)
            attn_mask = attn_mask.tril() if is_causal else attn_mask
        mask = ~attn_mask * _HIDDEN if attn_mask.dtype is torch.bool else attn_mask.float().clamp(min=_HIDDEN)
        return attend(query, key, value, mask, scale or query.shape[-1] ** -0.5).to(query.dtype)

    if injection.fire(text_config(injection.model)._attn_implementation == "sdpa"):
        functional.scaled_dot_product_attention = attention
