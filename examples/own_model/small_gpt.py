"""A decoder in plain PyTorch, in the manner of gpt-fast. It knows nothing of graphparity."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass
class ModelArgs:
    vocab_size: int = 256
    block_size: int = 1024
    n_layer: int = 3
    n_head: int = 4
    dim: int = 64


class KVCache(nn.Module):
    def __init__(self, rows, length, heads, size, like):
        super().__init__()
        self.register_buffer("keys", like.new_zeros(rows, length, heads, size), persistent=False)
        self.register_buffer("values", like.new_zeros(rows, length, heads, size), persistent=False)

    def update(self, rows, input_pos, keys, values):
        self.keys[rows[:, None], input_pos] = keys
        self.values[rows[:, None], input_pos] = values
        return self.keys[rows], self.values[rows]


def rotate(x, input_pos):
    half = x.shape[-1] // 2
    angles = input_pos[..., None, None] * 10000 ** (-torch.arange(half, device=x.device) / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat(
        [x[..., :half] * cos - x[..., half:] * sin, x[..., half:] * cos + x[..., :half] * sin], -1
    )


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.n_head, self.kv_cache = args.n_head, None
        self.wqkv = nn.Linear(args.dim, 3 * args.dim, bias=False)
        self.wo = nn.Linear(args.dim, args.dim, bias=False)

    def forward(self, x, input_pos, rows):
        q, k, v = self.wqkv(x).unflatten(-1, (3, self.n_head, -1)).unbind(2)
        k, v = self.kv_cache.update(rows, input_pos, rotate(k, input_pos), v)
        visible = torch.arange(k.shape[1], device=x.device) <= input_pos[:, None, :, None]
        heads = (each.transpose(1, 2) for each in (rotate(q, input_pos), k, v))
        return self.wo(functional.scaled_dot_product_attention(*heads, visible).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.w1 = nn.Linear(args.dim, 2 * args.dim, bias=False)
        self.w3 = nn.Linear(args.dim, 2 * args.dim, bias=False)
        self.w2 = nn.Linear(2 * args.dim, args.dim, bias=False)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(args.dim, 1e-5), Attention(args)
        self.ffn_norm, self.feed_forward = nn.RMSNorm(args.dim, 1e-5), FeedForward(args)

    def forward(self, x, input_pos, rows):
        x = x + self.attention(self.attention_norm(x), input_pos, rows)
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.config = args
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(Block(args) for _ in range(args.n_layer))
        self.norm = nn.RMSNorm(args.dim, 1e-5)
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)

    def setup_caches(self, max_batch_size, max_seq_length):
        heads = self.config.n_head
        shape = (max_batch_size, max_seq_length, heads, self.config.dim // heads)
        for layer in self.layers:
            layer.attention.kv_cache = KVCache(*shape, like=self.output.weight)

    def forward(self, idx, input_pos, rows):
        x = self.tok_embeddings(idx)
        for layer in self.layers:
            x = layer(x, input_pos, rows)
        return self.output(self.norm(x))
