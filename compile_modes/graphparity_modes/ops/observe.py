"""Turn what a call returned, and its inputs afterwards, into an Outcome."""

import itertools
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch

from graphparity.ops.outcome import GRADIENT, Outcome, Value
from graphparity.ops.tolerance import Format
from graphparity_modes.machine.storage import INTEGERS, is_strided, overlap
from graphparity_modes.ops.arguments import Arguments, dtype_name, leaves

_SPELT_OUT = (bool, int, str, bytes, bytearray, complex, Enum, range, slice, torch.dtype, type(None))
_NUMPY_INTEGERS = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, *INTEGERS.values())


@dataclass(frozen=True, eq=False)
class Differentiated:
    """What a call returned, and then its backward."""

    output: Any
    gradients: dict[str, torch.Tensor]


def named_leaves(output: Any, arguments: Arguments) -> tuple[dict[str, Any], dict[str, Any]]:
    """The call's outputs and its inputs, each as a dict from name to leaf value."""
    if isinstance(output, Differentiated):
        outputs, inputs = named_leaves(output.output, arguments)
        return outputs | {GRADIENT + name: x for name, x in output.gradients.items()}, inputs
    is_taken = "output" in (*arguments.names, *arguments.kwargs)
    return dict(leaves(output, "returned" if is_taken else "output")), dict(arguments.items())


def observe(output: Any, arguments: Arguments) -> Outcome:
    outputs, inputs = named_leaves(output, arguments)
    everything = outputs | inputs
    views = {name: x for name, x in everything.items() if isinstance(x, torch.Tensor) and is_strided(x)}
    pairs = itertools.combinations(views, 2)
    # A number that was taken from a tensor is no more precise than that tensor.
    floats = [x.dtype for x in views.values() if x.is_floating_point()]
    number = format_of(max(floats, key=lambda dtype: format_of(dtype).roundoff, default=torch.float64))
    return Outcome(
        {name: _value(value, name in inputs, number) for name, value in everything.items()},
        frozenset(pair for pair in pairs if overlap(views[pair[0]], views[pair[1]])),
    )


def format_of(dtype: torch.dtype) -> Format:
    try:
        info = torch.finfo(dtype)
        eps, smallest = info.eps, info.smallest_normal
    except NotImplementedError:  # packed, and compared as bits
        return Format(0.0, 0.0)
    # Hardware may flush float32's subnormals to zero.
    flushed = torch.finfo(torch.float32).smallest_normal if info.bits <= 32 else 0.0
    return Format(eps / 2, max(smallest * eps, flushed))


def _value(value: Any, is_input: bool, number: Format) -> Value:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return _tensor(value.detach(), is_input)
    if isinstance(value, float):
        return Value("float", (), np.array(value), format=number, is_input=is_input)
    if isinstance(value, set | frozenset):
        text = f"{{{', '.join(sorted(map(repr, value)))}}}"
    elif isinstance(value, list | tuple) and not value:
        text = "()"
    elif isinstance(value, (*_SPELT_OUT, np.ndarray)) or (not is_input and _has_own_repr(value)):
        text = repr(value)
    else:
        # The sides' devices may differ.
        kind = type(value).__name__
        opaque = not isinstance(value, torch.device)
        return Value(kind, text=f"a {kind}", is_input=is_input, opaque=opaque)
    return Value(type(value).__name__, text=text, is_input=is_input)


def _has_own_repr(value: Any) -> bool:
    return " at 0x" not in repr(value) and not isinstance(value, torch.device)


def _tensor(tensor: torch.Tensor, is_input: bool) -> Value:
    kind = dtype_name(tensor.dtype)
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        kind, tensor = f"{kind} {str(tensor.layout).removeprefix('torch.')}", tensor.to_dense()
    shape = tuple(tensor.shape)
    tensor = tensor.to("cpu", copy=True).resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point() and (form := format_of(tensor.dtype)).roundoff:
        data = (tensor if tensor.dtype is torch.float64 else tensor.float()).numpy()
        return Value(kind, shape, data, format=form, is_input=is_input)
    exact = tensor if tensor.dtype in _NUMPY_INTEGERS else tensor.view(INTEGERS[tensor.itemsize])
    return Value(kind, shape, exact.numpy(), is_input=is_input)
