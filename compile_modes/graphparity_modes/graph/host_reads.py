"""Which calls bring a tensor's values to the host. On a GPU they wait for the device, which no graph can."""

from typing import Any

import torch

_aten = torch.ops.aten


class CaptureError(RuntimeError):
    """The captured function does something that a graph cannot record."""


class HostRead(CaptureError):
    """The captured function reads a device tensor's values on the host."""


class NumpyRead(HostRead):
    """The captured function hands a tensor to numpy, where a recorder cannot follow."""


def reads_on_host(func: Any, args: Any, kwargs: Any) -> bool:
    if func in (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default):
        masked = any(index is not None and index.dtype == torch.bool for index in args[1])
        return masked and (func is _aten.index.Tensor or args[2].numel() > 1)
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
