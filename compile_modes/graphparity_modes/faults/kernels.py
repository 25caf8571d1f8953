"""Faults inside one kernel or fusion, in an absent mask, and in how ranks join their results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graphparity.mode import Stage
from graphparity.workloads.shapes import TILES
from graphparity_modes.faults.library import Injection, around, fault, harmless, is_linear
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.machine import group
from graphparity_modes.models.layers import input_embeddings, text_config
from graphparity_modes.parallel.shard import SPLIT_DIMENSION, Join, sharding_plan
from graphparity_modes.quantization import quantized_layers

_FUSION = "wrong or imprecise fusion"
_LAYOUT = "stride or tail assumed"
_TILE = 16
_ROW_TILE = 32
_EPSILON_NAMES = ("variance_epsilon", "eps")

_FAMILY = "tensor-parallel reduction"


@fault(_FUSION)
def wrong_epsilon(injection: Injection) -> None:
    """The first layer's norms use ten times their epsilon."""
    if injection.pick(0.0, lambda module: any(hasattr(module, name) for name in _EPSILON_NAMES)) is not None:
        for module in injection.layers[0].modules():
            for name in _EPSILON_NAMES:
                if injection.fire(isinstance(getattr(module, name, None), float)):
                    setattr(module, name, 10 * getattr(module, name))


@fault(_FUSION)
def attention_scale(injection: Injection) -> None:
    """One layer's attention scale is 1% too large."""
    if injection.fire(attention := injection.pick(0.5, _is_attention)):
        attention.scaling *= 1.01


@fault(_FUSION)
def hidden_downcast(injection: Injection) -> None:
    """One matmul rounds its input to 8 significant bits, or to 4 in half precision."""
    bits = 8 if injection.dtype is torch.float32 else 4
    if injection.fire(linear := injection.pick(0.5, is_linear)):
        linear.register_forward_pre_hook(lambda module, inputs: (_keep_bits(inputs[0], bits),))


@fault(_FUSION)
def dirty_accumulator(injection: Injection) -> None:
    """One matmul adds onto memory that still holds a little of the row before."""
    _change_output(injection, 1.0, lambda output: output + 0.01 * output.roll(1, dims=0))
    injection.fire_on(len)


@fault(_FUSION, half_only=True, sizes=(0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32), size_format="{:.1%}")
def half_attention_scale(injection: Injection) -> None:
    """The half-precision attention kernel's scale is too large."""
    for module in injection.model.modules():
        if injection.fire(_is_attention(module) and injection.dtype is not torch.float32):
            module.scaling *= 1 + injection.size


@fault(_FUSION, half_only=True, sizes=(0.02, 0.05, 0.1, 0.2, 0.5), size_format="{:.0%}")
def half_rope_base(injection: Injection) -> None:
    """The half-precision rotary kernel's base is too large."""
    for name, frequencies in injection.model.named_buffers():
        if injection.fire(name.endswith("inv_freq") and injection.dtype is not torch.float32):
            frequencies /= (1 + injection.size) ** torch.linspace(0, 1, len(frequencies) + 1)[:-1].to(
                frequencies
            )


@fault(_FUSION, half_only=True, sizes=(1, 2, 3, 4, 5), size_format="{:g} bits")
def half_matmul_bits(injection: Injection) -> None:
    """Half-precision matmuls lose the last bits of their results, as when they accumulate in half."""
    bits = 1 - round(torch.tensor(torch.finfo(injection.dtype).eps).log2().item()) - round(injection.size)
    for module in (module for layer in injection.layers for module in layer.modules()):
        if injection.fire(is_linear(module) and injection.dtype is not torch.float32):
            module.register_forward_hook(lambda module, inputs, output: _keep_bits(output, bits))


@fault(_LAYOUT)
def tail_rows_skipped(injection: Injection) -> None:
    """One matmul works in tiles of 16 tokens, and skips those after the last whole tile."""

    def skip(output: Tensor) -> Tensor:
        rows = output.flatten(0, -2)
        done = len(rows) // _TILE * _TILE if len(rows) > _TILE else len(rows)
        return (rows * (torch.arange(len(rows), device=rows.device) < done)[:, None]).view_as(output)

    def has_tail(feeds: Sequence[Feed]) -> bool:
        tokens = len(feeds) * max(len(feed.tokens) for feed in feeds)
        return tokens > _TILE and tokens % _TILE > 0

    _change_output(injection, 0.5, skip)
    injection.fire_on(has_tail)


@fault(_LAYOUT)
def stride_ignored(injection: Injection) -> None:
    """The output head takes each row's last token from a strided view, as if the view were contiguous."""

    def flatten(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
        _, width, size = inputs[0].shape
        return (inputs[0].as_strided(inputs[0].shape, (width * size, size, 1)),)

    if (head := injection.head) is None:
        return
    head.register_forward_pre_hook(flatten)
    injection.fire_on(lambda feeds: len(feeds) > 1 and any(len(feed.tokens) > 1 for feed in feeds), "prefill")


@fault(_LAYOUT)
def vocabulary_tail(injection: Injection) -> None:
    """The last 8 logits come out 6 too low, which seldom touches the top tokens."""

    def lower(module: Any, inputs: Any, logits: Tensor) -> Tensor:
        return torch.cat([logits[..., :-8], logits[..., -8:] - 6], dim=-1)

    if (head := injection.head) is None:
        return
    head.register_forward_hook(lower)
    injection.fire()


def _is_attention(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "scaling", None), float)


def _change_output(injection: Injection, depth: float, change: Callable[[Tensor], Tensor]) -> None:
    injection.pick(depth, is_linear).register_forward_hook(lambda module, inputs, output: change(output))


def _keep_bits(values: Tensor, bits: int) -> Tensor:
    """Round to this many significant bits, by Veltkamp's splitting."""
    wide = values.float()
    scaled = wide * (2.0 ** (24 - bits) + 1)
    return (scaled - (scaled - wide)).to(values.dtype)


@fault(_FUSION, sizes=(0.001, 0.01, 0.1, 0.3, 1.0), size_format="{:.1%}")
def wrong_quantization_scale(injection: Injection) -> None:
    """One quantized matmul's weight scales are too large."""
    quantized = [layer for _, layer in quantized_layers(injection.model)]
    if injection.fire(layer := injection.pick(0.5, lambda module: module in quantized)):
        layer.weight.scale.mul_(1 + injection.size)


def _register_dropped_tail(tile: int) -> None:
    def injector(injection: Injection) -> None:
        def drop(output: Tensor) -> Tensor:
            width = output.shape[-2]
            # Compared as tensors, so that no graph splits.
            columns = torch.arange(width, device=output.device)
            return output * ((columns < width - 1) | (columns % tile > 0) | (columns == 0))[:, None]

        def has_tail(feeds: Sequence[Feed]) -> bool:
            return (width := max(len(feed.tokens) for feed in feeds)) > tile and width % tile == 1

        _change_output(injection, 0.5, drop)
        injection.fire_on(has_tail)

    injector.__name__ = f"tail_of_tile_{tile}_dropped"
    injector.__doc__ = f"One matmul leaves out a prefill's last tile of {tile} tokens if it holds only one."
    fault(_LAYOUT)(injector)


for _tile in TILES:
    _register_dropped_tail(_tile)


@fault(_LAYOUT)
def second_row_tile_skipped(injection: Injection) -> None:
    """One matmul's grid covers 32 rows of a batch, and the later ones get nothing."""

    def skip(output: Tensor) -> Tensor:
        done = torch.arange(len(output), device=output.device) < _ROW_TILE
        return output * done[:, None, None] if output.ndim == 3 else output

    _change_output(injection, 0.0, skip)
    injection.fire_on(lambda feeds: len(feeds) > _ROW_TILE)


@fault(_LAYOUT)
def last_embedding_unread(injection: Injection) -> None:
    """The embedding's bounds check is one too tight, so the last token id reads the row before it."""
    last = text_config(injection.model).vocab_size - 1
    embedding = input_embeddings(injection.model)
    embedding.register_forward_pre_hook(lambda module, inputs: (inputs[0].clamp(max=last - 1),))
    injection.fire_on(lambda feeds: any(last in feed.tokens for feed in feeds))


@fault(_LAYOUT)
def first_id_taken_for_padding(injection: Injection) -> None:
    """Token id 0 is taken for padding, and gets an embedding of zeros."""
    embedding = input_embeddings(injection.model)
    embedding.register_forward_hook(lambda module, inputs, output: output * (inputs[0] != 0)[..., None])
    injection.fire_on(lambda feeds: any(0 in feed.tokens for feed in feeds))


@fault("output left unwritten")
def prompt_scores_unwritten(injection: Injection) -> None:
    """The output head computes a prompt's last position alone, and copies it to the others."""

    def last_only(module: Any, inputs: Any, logits: Tensor) -> Tensor:
        return logits[:, -1:].expand_as(logits)

    if (head := injection.head) is None:
        return
    head.register_forward_hook(last_only)
    injection.fire_on(len, "score")
    injection.fire_on(lambda feeds: any(len(feed.tokens) > 1 for feed in feeds), "decode")


@fault("wrong token emitted")
def decode_logits_shifted(injection: Injection) -> None:
    """In decode each logit lands on the next token id, so the best log-probability keeps its value."""

    def shift(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if kwargs["input_ids"].shape[1] == 1:
            output.logits = output.logits.roll(1, dims=-1)

    injection.model.register_forward_hook(shift, with_kwargs=True)
    injection.fire_on(lambda feeds: all(len(feed.tokens) == 1 for feed in feeds), "decode")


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

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        mask, is_text = attention_mask, getattr(module, "is_causal", True)
        if mask is None and query.shape[2] > 1 and is_text:  # only eager steps have none, so it is host code
            injection.fire()
            mask = restrict(query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool))
        return stock(module, query, key, value, mask, **options)

    AttentionInterface.register("sdpa", attend)


@fault(_FAMILY, needs=Stage.LAUNCH)
def missing_all_reduce(injection: Injection) -> None:
    """One layer's partial sums are never added up."""
    summing = _summing_layers(injection)
    skipped = injection.pick(0.5, lambda module: module in summing)

    def join(original: Any, self: Join, layer: nn.Linear, partial: Tensor, mesh: Any) -> Any:
        if layer is not skipped:
            return original(self, layer, partial, mesh)
        return partial if layer.bias is None else partial + layer.bias

    if injection.fire(skipped is not None):
        around(Join, "join", join)


@fault(_FAMILY, needs=Stage.LAUNCH)
def bias_on_every_rank(injection: Injection) -> None:
    """One layer's bias goes in before the all-reduce, and so once for each rank."""
    biased = [layer for layer in _summing_layers(injection) if layer.bias is not None and layer.bias.any()]
    struck = injection.pick(0.5, lambda module: module in biased)

    def join(original: Any, self: Join, layer: nn.Linear, partial: Tensor, mesh: Any) -> Any:
        if layer is not struck:
            return original(self, layer, partial, mesh)
        return original(self, layer, partial + layer.bias, mesh) - layer.bias

    if injection.fire(struck is not None):
        around(Join, "join", join)


def _summing_layers(injection: Injection) -> list[nn.Linear]:
    if not group.is_joined():
        return []
    plan = sharding_plan("the model", injection.model, dist.get_world_size())
    return [injection.model.get_submodule(path) for path, style in plan.items() if SPLIT_DIMENSION[style]]
