"""Paged attention in Triton, and a patch that makes it a model's attention.

graphparity check tiny:llama --mode 'patch("paged_attention:use_in_model")+serve'
"""

import torch
import triton
import triton.language as tl

from graphparity_modes.paged import use_paged_attention

QUERIES = 64


@triton.jit
def attention_kernel(
    query, key_cache, value_cache, out, tables, starts, seq_lens, table_stride, scale, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
):  # fmt: skip
    """One program takes a tile of one row's queries, with all the heads that share one KV head."""
    row, kv_head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, length = tl.load(starts + row), tl.load(seq_lens + row)
    count = tl.load(starts + row + 1) - first
    if tile * QUERIES >= count * GROUP:
        return
    lanes, columns = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, SIZE)
    token, head = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    places = ((first + token) * HEADS + head)[:, None] * SIZE + columns
    queries = tl.load(query + places, mask=(token < count)[:, None], other=0.0).to(tl.float32) * scale
    position = (length - count + token)[:, None]
    best, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    summed = tl.zeros([QUERIES, SIZE], tl.float32)
    for index in range(0, tl.cdiv(length, BLOCK)):
        block = tl.load(tables + row * table_stride + index).to(tl.int64)
        at = index * BLOCK + tl.arange(0, BLOCK)
        cells = ((block * BLOCK + tl.arange(0, BLOCK)) * KV_HEADS + kv_head)[:, None] * SIZE + columns
        keys = tl.load(key_cache + cells, mask=(at < length)[:, None], other=0.0).to(tl.float32)
        values = tl.load(value_cache + cells, mask=(at < length)[:, None], other=0.0).to(tl.float32)
        seen = (at <= position) & (at > position - window)
        scores = tl.where(seen, tl.dot(queries, tl.trans(keys), input_precision="ieee"), -1e30)
        highest = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.where(seen, tl.exp(scores - highest[:, None]), 0.0), tl.exp(best - highest)
        summed = summed * fade[:, None] + tl.dot(weights, values, input_precision="ieee")
        best, total = highest, total * fade + tl.sum(weights, 1)
    tl.store(out + places, summed / tl.maximum(total, 1e-30)[:, None], mask=(token < count)[:, None])


@triton.jit
def store_kernel(key, value, key_cache, value_cache, slots, count, WIDTH: tl.constexpr, TILE: tl.constexpr):
    lanes = tl.program_id(0) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + lanes // WIDTH, mask=lanes < count, other=-1)
    cells = slot * WIDTH + lanes % WIDTH
    tl.store(key_cache + cells, tl.load(key + lanes, mask=slot >= 0), mask=slot >= 0)
    tl.store(value_cache + cells, tl.load(value + lanes, mask=slot >= 0), mask=slot >= 0)


def paged_attention(query, key, value, step):
    """The head size and the block must be powers of two, from 16."""
    (_, heads, size), (_, block, kv_heads, _) = query.shape, step.key_cache.shape
    caches, tables, out = (step.key_cache, step.value_cache), step.block_tables, torch.empty_like(query)
    store_kernel[(triton.cdiv(key.numel(), 2048),)](
        key, value, *caches, step.slot_mapping, key.numel(), kv_heads * size, 2048
    )
    tiles = triton.cdiv(step.max_query_len * heads // kv_heads, QUERIES)
    attention_kernel[(len(tables), kv_heads, tiles)](
        query, *caches, out, tables, step.query_start_loc, step.seq_lens, tables.stride(0),
        step.scale, step.sliding_window or 2**30, heads, kv_heads, size, block, QUERIES,
    )  # fmt: skip
    return out


def use_in_model(model):
    use_paged_attention(model, paged_attention)
