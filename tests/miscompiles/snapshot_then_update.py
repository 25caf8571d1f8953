"""pytorch#198131: wrong values, a copy between two inputs runs after the source is mutated."""

import torch


def fn(*args):
    backup, state = args
    backup[0:, :] = state[0:, :]
    state.mul_(3.0)
    return state


def make_inputs():
    g = torch.Generator().manual_seed(1)
    return torch.randn(5, 7, generator=g), torch.randn(5, 7, generator=g)
