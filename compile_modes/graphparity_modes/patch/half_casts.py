"""Casts from float32 to half precision, which explain why a right kernel fails a float32 check."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch

_HALF = (torch.bfloat16, torch.float16)
_WATCHERS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


def half_cast(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> str | None:
    """The half-precision dtype to which an op with these tensors rounded float32, if it did."""
    dtype = next((tensor.dtype for tensor in outputs if tensor.dtype in _HALF), None)
    rounds = dtype is not None and any(tensor.dtype is torch.float32 for tensor in inputs)
    return str(dtype).removeprefix("torch.") if rounds else None


def calling_line() -> str:
    """The innermost running line that is neither torch's nor the watcher's."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_WATCHERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"
