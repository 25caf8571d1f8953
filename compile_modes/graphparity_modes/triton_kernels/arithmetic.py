"""What Triton's interpreter lacks: CUDA's libdevice, and bfloat16 and float8 that round as on a GPU.

numpy has neither float, so the interpreter keeps their bits in unsigned integers. Left alone, it adds and
multiplies those integers, and truncates where a GPU rounds to nearest. A right kernel would then fail.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import FunctionType
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import ReduceOps, TensorHandle, interpreter_builder

from graphparity_modes.triton_kernels.log import running_log

_HALF = {"bf16": "bfloat16", "fp16": "float16"}
_DTYPES = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ARITHMETIC = ("binary_op", "unary_op", "create_fma", "create_clampf")

_NEUTRAL, _CUDA = "triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"


_IN_NUMPY = (
    "abs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh "
    "asin acos atan atan2 asinh acosh atanh pow hypot fmod copysign isnan isinf signbit ldexp"
)
_FAST = "sin cos tan tanh exp log log2 log10 pow"
_IN_TORCH = {
    **{name: getattr(torch.special, name) for name in ("erf", "erfc", "erfinv", "erfcx")},
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    **{"normcdf": torch.special.ndtr, "normcdfinv": torch.special.ndtri, "lgamma": torch.lgamma},
    **{"cyl_bessel_i0": torch.special.i0, "cyl_bessel_i1": torch.special.i1},
}
_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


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
        half, log = _HALF.get(kind.scalar.name), running_log.get()
        if half and log and source.dtype.scalar.name == "fp32" and half not in log.casts:
            log.casts.append(half)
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


def _torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *arrays: function(*(torch.from_numpy(np.array(x)) for x in arrays)).numpy()


def _bits(kind: str) -> Callable[..., Any]:
    return lambda x: np.ascontiguousarray(x).view(kind)


def _each_word(function: Callable[[int, int], int]) -> Callable[..., Any]:
    return lambda x: np.vectorize(function)(x.astype(f"u{x.itemsize}").astype(object), 8 * x.itemsize)


def _round_away(x: Any) -> Any:
    return np.trunc(x) + np.copysign(np.abs(x - np.trunc(x)) >= 0.5, x)


_IN_FLOAT64: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{name: _torch(function) for name, function in _IN_TORCH.items()},
    **{f"fast_{name}f": getattr(np, name) for name in _FAST.split()},
    **{
        f"{source}2{target}_{mode}": rounding
        for source in ("float", "double")
        for target in ("int", "uint", "ll", "ull")
        for mode, rounding in _ROUNDINGS.items()
    },
    **dict.fromkeys(("int2float_rn", "uint2float_rn", "ll2float_rn", "double2float_rn"), np.asarray),
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda x: 10.0**x),
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("round", "llround"), _round_away),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **{
        "add_rn": np.add,
        "sub_rn": np.subtract,
        "mul_rn": np.multiply,
        "sqrt_rn": np.sqrt,
        "scalbn": np.ldexp,
    },
    "rcp_rn": np.reciprocal,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "sinpi": lambda x: np.sin(math.pi * x),
    "cospi": lambda x: np.cos(math.pi * x),
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda x, y: np.maximum(x - y, 0),
}
_ON_BITS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("int_as_float", "uint_as_float"), _bits("f4")),
    **{"float_as_int": _bits("i4"), "float_as_uint": _bits("u4"), "nextafter": np.nextafter},
    **{"longlong_as_double": _bits("f8"), "double_as_longlong": _bits("i8")},
    "popc": _each_word(lambda word, width: word.bit_count()),
    "clz": _each_word(lambda word, width: width - word.bit_length()),
    "ffs": _each_word(lambda word, width: (word & -word).bit_length()),
}


def _compute(name: str, library: str, path: str, symbol: str, handles: Any, kind: Any, is_pure: bool) -> Any:
    arrays = [handle.data for handle in handles]
    if name in _ON_BITS:
        result = _ON_BITS[name](*arrays)
    else:
        result = _IN_FLOAT64[name](*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays))
    return interpreter.TensorHandle(
        np.asarray(result).astype(interpreter._get_np_dtype(kind.scalar)), kind.scalar
    )


def _call(name: str, declared: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call CUDA's own declaration, so that dtypes are accepted and refused as they are on a GPU."""
    if name not in _IN_FLOAT64 and name not in _ON_BITS:
        raise NotImplementedError(f"there is no stand-in for libdevice's {name}")
    builder = vars(interpreter.interpreter_builder)
    with mock.patch.dict(builder, create_extern_elementwise=partial(_compute, name)):
        try:
            return declared(*args, **kwargs | {"_semantic": interpreter.interpreter_semantic})
        except KeyError:
            dtypes = ", ".join(str(getattr(x, "dtype", type(x).__name__)) for x in args)
            raise TypeError(f"libdevice's {name} takes no {dtypes}; cast to float32 first") from None


@cache
def _stand_ins() -> dict[str, Callable[..., Any]]:
    functions = vars(import_module(_CUDA)).items()
    return {name: partial(_call, name, x) for name, x in functions if isinstance(x, FunctionType)}


def with_libdevice(scope: dict[str, Any]) -> dict[str, Any]:
    """The scope, with a stand-in for each libdevice function that was imported by name."""
    imported = {
        key: _stand_ins().get(value.__name__, value)
        for key, value in scope.items()
        if isinstance(value, FunctionType) and value.__module__ in (_NEUTRAL, _CUDA)
    }
    return scope | imported


@contextmanager
def interpreted_libdevice() -> Iterator[None]:
    with (
        mock.patch.dict(vars(import_module(_NEUTRAL)), _stand_ins()),
        mock.patch.dict(vars(import_module(_CUDA)), _stand_ins()),
    ):
        yield
