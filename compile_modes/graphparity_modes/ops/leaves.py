"""Every value inside a nested structure, with a name such as `output[0]` or `meta.lengths`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

_DEEPEST_OBJECT = 6  # any object may lead to half of the process


def leaves(value: Any, name: str, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A list, a tuple and a named tuple are all the same here, and so is any kind of mapping."""
    if id(value) in outer:
        return
    children = _children(value, outer)
    if not children:
        yield name, value
    for suffix, child in children:
        yield from leaves(child, name + suffix, (*outer, id(value)))


def _children(value: Any, outer: tuple[int, ...]) -> list[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | np.ndarray | type | ModuleType):
        return []
    if isinstance(value, torch.nn.Module):
        weights = (*value.named_parameters(), *value.named_buffers())
        return [(f".{key}", tensor) for key, tensor in weights]
    if isinstance(value, Mapping):
        return [(f"[{json.dumps(k) if isinstance(k, str) else repr(k)}]", item) for k, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if callable(value) or len(outer) > _DEEPEST_OBJECT:
        return []
    slots = [slot for slot in getattr(type(value), "__slots__", ()) if not slot.startswith("__")]
    attributes = getattr(value, "__dict__", {}) | {slot: getattr(value, slot, None) for slot in slots}
    inside = [(f".{key}", item) for key, item in attributes.items()]
    found = (leaf for _, item in inside for _, leaf in leaves(item, "", (*outer, id(value))))
    return inside if any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in found) else []
