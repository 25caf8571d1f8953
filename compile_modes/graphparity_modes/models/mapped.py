"""Leaves a checkpoint's matrices in their file until a rank takes its share, so that none holds them all."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import core_model_loading

_READER = "_materialize_copy"  # private to transformers; without it, each rank casts the whole on the host


def load_mapped(load: Callable[[], tuple[Any, Any]], dtype: torch.dtype) -> tuple[Any, Any]:
    """Call `from_pretrained` with its casts of matrices to `dtype` put off. It maps what it need not cast."""
    if (read := getattr(core_model_loading, _READER, None)) is None:
        return load()
    wanted, settled = dtype, set[int]()

    def read_as_stored(tensor: Any, device: Any = None, dtype: Any = None) -> Any:
        stored = read(tensor, device, None)
        if stored.ndim > 1 and dtype is wanted:
            return stored
        settled.add((cast := stored.to(dtype or stored.dtype)).data_ptr())
        return cast

    with mock.patch.object(core_model_loading, _READER, read_as_stored):
        model, report = load()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight.data_ptr() not in settled:
            weight.put_off_dtype = wanted
    return model, report


def taken(weight: Tensor, share: Tensor, device: torch.device) -> Tensor:
    """This share of a weight, or all of it, on its device and in its dtype. The weight is then spent."""
    dtype = getattr(weight, "put_off_dtype", None)
    own = share.to(device, dtype or share.dtype, copy=share is not weight)
    if dtype and own is not weight and weight.is_contiguous():
        _give_back_pages(weight)
    return own


def _give_back_pages(weight: Tensor) -> None:
    """A file's pages count as this process's memory for as long as any of it is mapped."""
    first = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    if (size := (weight.data_ptr() + weight.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
