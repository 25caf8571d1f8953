"""pytorch#196468: wrong values, attention fusion ignores which axis the softmax runs over."""

import torch


def fn(*args):
    query, key, value = args
    scores = (query @ key.transpose(-2, -1)) / 4.0
    return scores.softmax(dim=1) @ value


def make_inputs():
    g = torch.Generator().manual_seed(12)
    return tuple(torch.randn(2, 3, n, 16, generator=g) for n in (5, 7, 7))
