"""Other values for a call's tensors, and how they are put into buffers that already exist."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from graphparity_modes.machine.storage import is_strided
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.side import Run, Side


def new_values(side: Side, arguments: Arguments, first: Run) -> Iterator[Arguments]:
    """Yield varied inputs, most changed first. A kernel's integers stay: they may be offsets or links."""
    has_kernels = side.launches.count or first.watch.library_calls
    for changes_integers in (True, False):
        varied = arguments.copy()
        for name, tensor in varied.tensors().items():
            if not is_strided(tensor) or not tensor.numel():
                continue
            is_quantized = tensor.itemsize == 1 and tensor.dim() > 1 and tensor.dtype is not torch.bool
            with suppress(NotImplementedError):  # a dtype with no arithmetic keeps its values
                if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1):
                    load(tensor, 0.75 * _rolled(tensor))
                elif changes_integers and side.is_on_host(name):  # a smaller length is the safe way to go
                    load(
                        tensor,
                        ~tensor if tensor.dtype is torch.bool else tensor - (tensor > 0).to(tensor.dtype),
                    )
                elif changes_integers and (is_quantized or not has_kernels):
                    load(tensor, _rolled(tensor))
        yield varied


def _rolled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.roll(1, 0) if tensor.dim() else tensor.clone()


def load(target: torch.Tensor, values: torch.Tensor) -> None:
    if is_strided(target):
        for dimension, stride in enumerate(target.stride()):
            if stride == 0 and target.shape[dimension]:  # an expanded tensor holds each value once
                target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
    target.copy_(values)


def load_all(targets: dict[str, torch.Tensor], arguments: Arguments) -> None:
    for name, values in arguments.tensors().items():
        load(targets[name], values)
