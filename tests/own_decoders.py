"""Decoders in plain PyTorch, and faults for them."""

import sys
from collections import namedtuple
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "examples" / "own_model"))
from adapter import model as example

Pair = namedtuple("Pair", "keys values")


class InLockstep(nn.Module):
    """Reads the first row's positions alone, and keeps its cache in nested tuples."""

    vocabulary, context, ragged = 100, 200, False

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(100, 32), nn.Embedding(201, 32)
        self.mixers = nn.ModuleList(nn.Linear(32, 96) for _ in range(2))
        self.head = nn.Linear(32, 100)

    def allocate(self, slots, positions):
        shape = (slots, positions + 1, 32)
        self.cache = tuple(Pair(*(self.head.weight.new_zeros(shape) for _ in "kv")) for _ in self.mixers)

    def forward(self, tokens, positions, slots):
        length = self.cache[0][0].shape[1]
        shared = torch.where(positions[0] < 0, length - 1, positions[0])
        hidden = self.tokens(tokens) + self.places(shared)
        for mixer, (keys, values) in zip(self.mixers, self.cache, strict=True):
            query, keys[slots[:, None], shared], values[slots[:, None], shared] = mixer(hidden).chunk(3, -1)
            visible = torch.arange(length) <= shared[:, None]
            hidden = hidden + nn.functional.scaled_dot_product_attention(
                query, keys[slots], values[slots], visible
            )
        return self.head(hidden)


class LastLogitsOnly(InLockstep):
    def forward(self, tokens, positions, slots):
        return super().forward(tokens, positions, slots)[:, -1]


def in_lockstep():
    return InLockstep()


def last_logits_only():
    return LastLogitsOnly()


def unadapted():
    from small_gpt import ModelArgs, Transformer

    return Transformer(ModelArgs())


def slots_forgotten():
    model = example()
    model.register_forward_pre_hook(lambda _, given: (*given[:2], given[2] * 0))
    return model


def branch_too_large(model):
    model.layers[1].feed_forward.register_forward_hook(lambda module, inputs, output: output * 1.05)


def norm_in_float32(model):
    norm = model.layers[0].ffn_norm
    norm.forward = lambda x: (
        x.float() * x.float().square().mean(-1, True).add(1e-5).rsqrt() * norm.weight
    ).to(x)
