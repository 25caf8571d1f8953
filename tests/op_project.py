"""The functions that an `[[op]]` table names."""

import os

import torch

_random = torch.Generator().manual_seed(0)


def softmax_into(x, counts):
    counts += (x > 0).sum(-1)
    return (x * float(os.environ.get("DRIFT", "1"))).softmax(-1), x[0]


def right(x, counts):
    counts += (x > 0).sum(-1)
    scaled = x.float() * float(os.environ.get("DRIFT", "1"))
    weights = (scaled - scaled.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype), x[0]


def wrong(x, counts):
    return right(x, counts.clone())


def untrained(x, counts):
    return right(x.detach(), counts)


def crashing(x, counts):
    os.abort()


def make_inputs():
    """Other values each time: a golden file brings its own."""
    x = torch.randn(3, int(os.environ.get("WIDTH", "9")), generator=_random)
    x[0, 0], x[1, 1] = 1, -torch.inf
    return x.T, torch.full((x.shape[1],), 2**60)
