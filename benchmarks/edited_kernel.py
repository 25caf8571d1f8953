"""A right patch for `speed.py`. EDIT in the environment stands for an edit to it."""

import os

import torch


def install(model: torch.nn.Module) -> None:
    pieces = 2 + int(os.environ.get("EDIT", 0))

    def norm(module: torch.nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        squares = sum(piece.float().square().sum(-1, keepdim=True) for piece in hidden.chunk(pieces, -1))
        scale = (squares / hidden.shape[-1] + module.variance_epsilon).rsqrt()
        return module.weight * (hidden * scale).to(hidden.dtype)

    type(model.model.norm).forward = norm


def install_wrong(model: torch.nn.Module) -> None:
    model.model.norm.variance_epsilon = 1e3
