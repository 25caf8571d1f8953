"""Inputs in a safetensors file: each storage as bytes, and in the metadata the views and everything else."""

import json
import math
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from graphparity.base.files import require_writable
from graphparity.errors import UsageError, first_line
from graphparity_modes.machine.storage import elements_of, is_strided
from graphparity_modes.ops.arguments import dtype_name

_KEY, _VERSION = "graphparity_inputs", 1


def save_inputs(path: str | os.PathLike[str], inputs: Any, kwargs: dict[str, Any] | None = None) -> None:
    """Save a call's arguments to a safetensors file, keeping strides, offsets and aliasing."""
    call, contents = encode_call(tuple(inputs), kwargs or {})
    described = json.dumps({"version": _VERSION, "call": call})
    require_writable(os.fspath(path))
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(contents, os.fspath(path), {_KEY: described})
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {first_line(error)}") from None


def load_inputs(path: str | os.PathLike[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments, on the CPU."""
    if not Path(path).is_file():
        raise UsageError(
            f"there is no file {path}; inputs is a tuple of arguments, or the path of saved ones"
        )
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            described = json.loads((file.metadata() or {})[_KEY])
            contents = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if described["version"] > _VERSION:
            raise UsageError(f"{path} was saved by a newer graphparity; upgrade it")
        return decode_call(described["call"], contents)
    except UsageError:
        raise
    except Exception as error:
        reason = f"{path} does not hold saved inputs ({first_line(error)})"
        raise UsageError(f"{reason}; write it with save= or save_inputs") from None


def encode_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    """Encode a call as strict JSON data, plus the bytes of the storages that it names."""
    storages: dict[torch.UntypedStorage, str] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_strided(value):
            value, requires_grad = value.resolve_conj().resolve_neg(), value.requires_grad
            key = storages.setdefault(value.untyped_storage(), str(len(storages)))
            view = [key, dtype_name(value.dtype), value.storage_offset(), [*value.shape], [*value.stride()]]
            return {"tensor": view} | ({"requires_grad": True} if requires_grad else {})
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: list(map(encode, value))}
        if type(value) is dict:
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if type(value) is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise UsageError(f"a {type(value).__name__} cannot be saved; pass tensors, numbers, lists and dicts")

    call = encode((args, kwargs))
    return call, {key: elements_of(storage).to("cpu", copy=True) for storage, key in storages.items()}


def decode_call(call: Any, contents: dict[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = _decode(call, contents)
    return tuple(args), dict(kwargs)


def _decode(data: Any, contents: dict[str, torch.Tensor]) -> Any:
    match data:
        case {"tensor": [key, dtype, offset, shape, strides]}:
            # as_strided refuses a view that leaves its storage, where set_ would grow it.
            whole = elements_of(contents[key].untyped_storage(), _dtype(dtype))
            view = whole.as_strided(shape, strides, offset)
            return view.detach().requires_grad_() if data.get("requires_grad") else view
        case {"dtype": name}:
            return _dtype(name)
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return [_decode(item, contents) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, contents) for item in items)
        case {"dict": pairs}:
            return {_decode(key, contents): _decode(item, contents) for key, item in pairs}
    return data


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype
