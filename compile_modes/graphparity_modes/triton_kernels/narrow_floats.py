"""bfloat16 and float8 in the interpreter, made to round as a GPU does.

numpy has neither, so the interpreter keeps their bits in unsigned integers. Left alone, it adds and
multiplies those integers, and truncates where a GPU rounds to nearest. A right kernel would then fail.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, TensorHandle, interpreter_builder

_DTYPES = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ARITHMETIC = ("binary_op", "unary_op", "create_fma", "create_clampf")


def _is_narrow(value: Any) -> bool:
    """Whether this holds bfloat16 or float8 bits. A comparison keeps that type, but holds booleans."""
    return (
        isinstance(value, TensorHandle)
        and value.dtype.scalar.name in _DTYPES
        and value.data.dtype.kind == "u"
    )


def _widen(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    bits = torch.from_numpy(np.array(value.data).view(f"i{value.data.itemsize}"))
    return TensorHandle(bits.view(_DTYPES[value.dtype.scalar.name]).float().numpy(), tl.float32)


def _narrow(value: Any, kind: Any) -> Any:
    dtype = _DTYPES[kind.name]
    wide = torch.from_numpy(np.array(value.data, np.float32))
    if dtype.itemsize == 1:  # a GPU saturates
        wide = wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    bits = wide.to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy()
    return TensorHandle(bits.view(f"u{dtype.itemsize}"), kind)


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    def compute(first: Any, *others: Any) -> Any:
        if not _is_narrow(first):
            return method(first, *others)
        result = method(*map(_widen, (first, *others)))
        return _narrow(result, first.dtype.scalar) if result.data.dtype.kind == "f" else result

    return compute


def _converting(method: Callable[..., Any]) -> Callable[..., Any]:
    def convert(source: Any, kind: Any, *rounding: Any) -> Any:
        toward_zero = any(mode is not None and mode.name == "RTZ" for mode in rounding)
        if kind.scalar.name in _DTYPES and not toward_zero:
            return _narrow(_widen(source), kind.scalar)
        if _is_narrow(source) and not toward_zero:
            return interpreter_builder.cast_impl(_widen(source), kind)
        return method(source, kind, *rounding)

    return convert


def _reducing(method: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(reduction: Any, tensor: Any) -> Any:
        if not _is_narrow(tensor.handle):
            return method(reduction, tensor)
        total = method(reduction, tl.tensor(_widen(tensor.handle), tensor.type.with_element_ty(tl.float32)))
        kind = total.type.with_element_ty(tensor.dtype) if total.type.is_block() else tensor.dtype
        return tl.tensor(_narrow(total.handle, tensor.dtype), kind)

    return reduce


@contextmanager
def correct_narrow_floats() -> Iterator[None]:
    builder, dot = interpreter_builder, interpreter_builder.create_dot
    methods = {name: _in_float32(getattr(builder, name)) for name in _ARITHMETIC}
    methods |= {name: _converting(getattr(builder, name)) for name in ("cast_impl", "create_fp_to_fp")}
    methods["create_dot"] = lambda a, b, *rest: dot(_widen(a), _widen(b), *rest)
    with (
        mock.patch.dict(vars(builder), methods),
        mock.patch.object(ReduceOps, "sum", _reducing(ReduceOps.sum)),
    ):
        yield
