"""Lets a paged-attention kernel write and read the cache itself, as it does in a server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graphparity.errors import Unavailable
from graphparity_modes.inprocess.cache import PAGED_ATTENTION, StepCache
from graphparity_modes.inprocess.paging import PagedCache
from graphparity_modes.models.layers import require_transformers


@dataclass(frozen=True)
class PagedStep:
    """One layer's cache, and where this step's tokens belong in it. A row is a request."""

    key_cache: Tensor  # [blocks, block, KV heads, head size]
    value_cache: Tensor
    block_tables: Tensor  # [rows, most blocks] int32; what follows a row's last block is stale
    slot_mapping: Tensor  # [tokens] int64: block * block size + offset, or -1 for padding
    query_start_loc: Tensor  # [rows + 1] int32: each row's first token
    query_lens: Tensor  # [rows] int32; 0 for a padding row
    seq_lens: Tensor  # [rows] int32, the new tokens included
    max_query_len: int
    scale: float
    sliding_window: int | None  # how many keys a token sees, its own included
    softcap: float | None
    sinks: Tensor | None  # [heads]


# From query [tokens, heads, head size] and the new key and value [tokens, KV heads, head size].
PagedKernel = Callable[[Tensor, Tensor, Tensor, PagedStep], Tensor]


def use_paged_attention(model: Any, kernel: PagedKernel) -> None:
    """Make `kernel` the model's attention. It stores the new keys and values, and returns a query's shape."""

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        if not getattr(module, "is_causal", True):  # a vision tower caches nothing
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)
        if (view := options.get("paged_step")) is None:
            raise Unavailable(
                "this model hands no keywords to its attention, so no paged kernel can run in it"
            )
        return _through(kernel, view, module.layer_idx, query, key, value, options), None

    require_transformers(model, "a paged kernel")
    AttentionInterface.register(PAGED_ATTENTION, attend)
    model.set_attn_implementation(PAGED_ATTENTION)
    if model.config._attn_implementation != PAGED_ATTENTION:
        raise Unavailable(f"{model.config.model_type} takes no other attention function, so no paged kernel")


def _through(
    kernel: PagedKernel,
    view: StepCache,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Pack the left-padded [B, heads, T, head size] into tokens, run the kernel, and unpack its output."""
    cache, (rows, heads, width, size) = view.cache, query.shape
    assert isinstance(cache, PagedCache)
    if cache.keys[layer] is None or cache.keys[layer].shape[1:] != (key.shape[1], key.shape[3]):
        raise Unavailable("this model's attention does not read what it caches, so no paged kernel fits it")
    real = (view.positions >= 0) & (view.slots != cache.spare_slot)[:, None]
    order = (~real).flatten().int().argsort(stable=True)
    if view.exact:  # only a traced or captured step has padding, at its end
        order = order[: int(real.sum())]
    lengths, is_real = real.sum(1).int(), real.flatten()[order]
    step = PagedStep(
        key_cache=cache.pool(cache.keys[layer]),
        value_cache=cache.pool(cache.values[layer]),
        block_tables=torch.where(real[:, -1:], cache.tables[view.slots], 0),
        slot_mapping=torch.where(is_real, view.writes.flatten()[order], -1),
        query_start_loc=torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
        query_lens=lengths,
        seq_lens=((view.positions[:, -1] + 1) * real[:, -1]).int(),
        max_query_len=width,
        scale=options.get("scaling") or size**-0.5,
        sliding_window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    output = query.new_zeros(rows * width, heads, value.shape[3])
    if len(order):
        packed = [each.transpose(1, 2).flatten(0, 1)[order] for each in (query, key, value)]
        attended = kernel(packed[0], packed[1], packed[2], step)
        output[order] = torch.where(is_real[:, None, None], attended.view(len(order), heads, -1), 0)
    return output.view(rows, width, heads, -1)
