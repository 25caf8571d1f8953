"""pytorch#191308: wrong dtype, a one-row int8 batched matmul comes back as int64."""

import torch


def fn(*args):
    row, weights = args
    return row @ weights


def make_inputs():
    g = torch.Generator().manual_seed(8)
    row = torch.randint(-4, 5, (1, 1, 4), generator=g, dtype=torch.int8)
    weights = torch.randint(-4, 5, (1, 4, 3), generator=g, dtype=torch.int8)
    return row, weights
