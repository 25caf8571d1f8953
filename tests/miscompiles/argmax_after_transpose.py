"""pytorch#197739: wrong index, a flat arg-reduction of a transposed tensor follows memory order."""

import torch


def fn(*args):
    (scores,) = args
    shifted = scores.transpose(0, 1) - 2.0
    return shifted.argmax(), shifted.argmin()


def make_inputs():
    g = torch.Generator().manual_seed(14)
    scores = torch.rand(3, 5, generator=g)
    scores[0, 3] = 9.0
    scores[2, 1] = -9.0
    return (scores,)
