"""Faults that show only under a scheduler or a weight update, and their healthy neighbours."""

import dataclasses

import torch

from graphparity_modes.paged import use_paged_attention


def second_chunk_forgets(model):
    """The gated delta rule ignores the state that it is handed (transformers#45513)."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    rule = qwen.torch_chunk_gated_delta_rule
    qwen.torch_chunk_gated_delta_rule = lambda *given, **named: rule(
        *given, **named | {"initial_state": None}
    )


def decodes_read_the_last_rows(model):
    """Beside a prefill, decoding rows are taken to be the batch's last (vllm#40766)."""
    decodes = []

    def find(module, given, named):
        positions = named["position_ids"]
        decodes[:] = [((positions > 0).sum(1) == 1) & (positions[:, -1] > 1)]

    def swap(module, given, queries):
        if 0 < (count := int(decodes[0].sum())) < len(queries):
            queries[decodes[0]] = queries[-count:].clone()

    model.model.register_forward_pre_hook(find, with_kwargs=True)
    model.model.layers[1].self_attn.q_proj.register_forward_hook(swap)


def merges_once(model):
    """Gate and up projections are merged into a copy that no update reaches (vllm#55087)."""
    for layer in model.model.layers:
        _merge(layer.mlp)


def merges_after_each_load(model):
    merges_once(model)
    model.register_load_state_dict_post_hook(lambda module, keys: merges_once(module))


def _merge(mlp):
    merged = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])

    def forward(values):
        gate, up = (values @ merged.T).chunk(2, -1)
        return mlp.down_proj(mlp.act_fn(gate) * up)

    mlp.forward = forward


def paged_in_torch(model):
    use_paged_attention(model, _attend)


def paged_without_window(model):
    def attend(query, key, value, step):
        return _attend(query, key, value, dataclasses.replace(step, sliding_window=None))

    use_paged_attention(model, attend)


def triton_takes_blocks_in_order(model):
    from paged_attention import paged_attention

    def attend(query, key, value, step):
        tables = step.block_tables
        following = (tables[:, :1] + torch.arange(tables.shape[1])) % len(step.key_cache)
        return paged_attention(query, key, value, dataclasses.replace(step, block_tables=following.int()))

    use_paged_attention(model, attend)


def _attend(query, key, value, step):
    real, out = step.slot_mapping >= 0, torch.zeros_like(query)
    for cache, new in ((step.key_cache, key), (step.value_cache, value)):
        cache.view(-1, *new.shape[1:])[step.slot_mapping[real]] = new[real]
    rows = zip(step.block_tables, step.query_start_loc, step.query_lens, step.seq_lens, strict=False)
    for table, first, count, length in rows:
        keys, values = (each[table].flatten(0, 1)[:length] for each in (step.key_cache, step.value_cache))
        behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind < (step.sliding_window or length))
        heads_first = (each.transpose(0, 1) for each in (query[first : first + count], keys, values))
        out[first : first + count] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, seen, scale=step.scale, enable_gqa=True
        ).transpose(0, 1)
    return out
