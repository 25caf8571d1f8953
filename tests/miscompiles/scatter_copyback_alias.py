"""pytorch#195451: aliasing, a scatter result copied back is returned as the input itself (values agree)."""

import torch


def fn(*args):
    cache, step = args
    snapshot = cache.slice_scatter(step, dim=1, start=3, end=5)
    cache.copy_(snapshot)
    return snapshot


def make_inputs():
    g = torch.Generator().manual_seed(7)
    return torch.randn(4, 8, generator=g), torch.randn(4, 2, generator=g)
