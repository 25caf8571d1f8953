"""pytorch#187580: NaN difference, a float times integer zero is folded to zero and hides NaN and inf."""

import torch


def fn(*args):
    live, masked = args
    return live + masked * 0


def make_inputs():
    g = torch.Generator().manual_seed(15)
    live = torch.randn(4, 6, generator=g)
    masked = torch.randn(4, 6, generator=g)
    masked[1, 2] = float("nan")
    masked[3, 0] = float("inf")
    return live, masked
