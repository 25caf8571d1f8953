"""Tensors as views of bytes, and kernels that write them behind torch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from graphparity_modes.machine import private

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_VALUES = {int, float, bool, str, type(None), torch.dtype, torch.device}


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether the tensor is fully described by a storage, a dtype, an offset and strides."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def elements_of(storage: torch.UntypedStorage, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def view_like(
    tensor: torch.Tensor, storage: torch.UntypedStorage, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The same offset, shape and strides over another storage."""
    view = torch.empty(0, dtype=dtype or tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The tensor's address range, from its first byte to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.itemsize if tensor.numel() else 0)


def bytes_under(tensor: torch.Tensor, marks: torch.Tensor, first_address: int) -> torch.Tensor:
    """The view of `marks` (one element per byte from `first_address`) over the tensor's bytes."""
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return marks.as_strided(
        (*tensor.shape, tensor.itemsize), (*strides, 1), tensor.data_ptr() - first_address
    )


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the tensors share a byte. Two columns of one matrix do not."""
    (start, end), (other_start, other_end) = span(one), span(other)
    if one.device != other.device or max(start, other_start) >= min(end, other_end):
        return False
    first = min(start, other_start)
    marks = torch.zeros(max(end, other_end) - first, dtype=torch.bool, device="cpu")
    bytes_under(one, marks, first).fill_(True)
    return bool(bytes_under(other, marks, first).any())


def gaps_between(views: list[torch.Tensor]) -> torch.Tensor | None:
    """A mask of the bytes in these views' shared storage that none covers, or None if there are none."""
    storage = views[0].untyped_storage()
    if any(view.is_contiguous() and view.nbytes == storage.nbytes() for view in views):
        return None
    gaps = torch.ones(storage.nbytes(), dtype=torch.bool, device="cpu")
    for view in views:
        if view.numel():
            bytes_under(view, gaps, storage.data_ptr()).fill_(False)
    return gaps if gaps.any() else None


def tensors_in(value: Any) -> list[torch.Tensor]:
    """It runs for each op that is watched or captured, so plain containers are spared torch's slow walk."""
    found, waiting = [], [value]
    while waiting:
        if (kind := type(item := waiting.pop())) in (list, tuple, dict):
            waiting += reversed(item.values() if kind is dict else item)
        elif isinstance(item, torch.Tensor):
            found.append(item)
        elif kind not in _PLAIN_VALUES:
            found += [leaf for leaf in private.flatten(item)[0] if isinstance(leaf, torch.Tensor)]
    return found


class RecordingMode(private.DispatchMode):
    """A dispatch mode that records calls for a later replay."""

    def launch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def call_opaque(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that bypasses the dispatcher. A capture records one call, with frozen arguments."""
    tape = next((mode for mode in private.active_dispatch_modes() if isinstance(mode, RecordingMode)), None)
    if tape is None:
        return function(*args, **kwargs)
    with private.without_dispatch_modes():
        return tape.launch(function, args, kwargs)
