"""A patch that gives a Llama another RMSNorm, and one with a fault. From the repository's root:

graphparity check tiny:llama --mode 'patch("examples.fused_norm:install")'
"""

import torch


def rms_norm(module: torch.nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    squares = sum(half.float().square().sum(-1, keepdim=True) for half in hidden.chunk(2, -1))
    scale = (squares / hidden.shape[-1] + module.variance_epsilon).rsqrt()
    return (module.weight * hidden.float() * scale).to(hidden.dtype)


def install(model: torch.nn.Module) -> None:
    type(model.model.norm).forward = rms_norm


def install_without_weight(model: torch.nn.Module) -> None:
    type(model.model.norm).forward = lambda module, hidden: rms_norm(module, hidden) / module.weight
