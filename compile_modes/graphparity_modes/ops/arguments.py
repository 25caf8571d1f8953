"""One call's arguments: the name of each value inside them, and copies that keep strides and aliasing."""

import copy
import dataclasses
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch

from graphparity.errors import UsageError, first_line
from graphparity_modes.machine import private
from graphparity_modes.machine.storage import is_strided, view_like

# Given the views of one storage by name: a new storage, and the views' new dtype if it changes.
Relocate = Callable[[dict[str, torch.Tensor]], tuple[torch.UntypedStorage, torch.dtype | None]]
_DEEPEST_OBJECT = 6  # any object may lead to half of the process


@dataclass(frozen=True, eq=False)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...] = ()  # of the positional ones
    upstream: dict[str, torch.Tensor] = field(default_factory=dict)  # for a backward, by the output's name

    def named_after(self, *functions: Any) -> "Arguments":
        """A copy that names positional arguments after the first function with real parameter names."""
        choices = [_positional_names(function, self) for function in functions if callable(function)]
        numbered = tuple(f"args[{index}]" for index in range(len(self.args)))
        return replace(
            self, names=next((names for names in choices if names and names != numbered), numbered)
        )

    def items(self) -> Iterator[tuple[str, Any]]:
        names = self.names or self.named_after().names
        for name, value in (*zip(names, self.args, strict=True), *self.kwargs.items()):
            yield from leaves(value, name)
        for name, value in self.upstream.items():
            yield f"upstream gradient of {name}", value

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.items() if isinstance(value, torch.Tensor)}

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def copy(
        self,
        relocate: Relocate = lambda views: (next(iter(views.values())).untyped_storage().clone(), None),
        move: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, tensor: tensor.clone(),
        instead: Mapping[str, torch.Tensor] | None = None,
    ) -> "Arguments":
        """Deep-copy, keeping strides and aliasing. `move` copies non-strided tensors, like sparse ones.

        The tensors of `instead` take the place of those with their names.
        """
        copies: dict[int, Any] = {}
        by_storage: dict[torch.UntypedStorage, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, value in self.items():
            if instead and name in instead:
                copies[id(value)] = instead[name]
            elif isinstance(value, torch.Tensor) and is_strided(value) and not value.is_neg():
                by_storage[value.untyped_storage()][name] = value
            elif isinstance(value, torch.Tensor):
                copies[id(value)] = move(name, value.detach())
            elif not isinstance(value, list | dict | set | bytearray | np.ndarray | torch.Generator):
                copies[id(value)] = value  # it holds no tensor, and may be a thing that cannot be copied
        for views in by_storage.values():
            copies |= _rebuilt(list(views.values()), *relocate(views))
        try:
            args, kwargs, upstream = copy.deepcopy((self.args, self.kwargs, self.upstream), copies)
        except Exception as error:
            reason = f"an argument cannot be copied ({first_line(error)})"
            raise UsageError(f"{reason}; pass its tensors, and close over the rest") from None
        return Arguments(args, kwargs, self.names, upstream)

    def __str__(self) -> str:
        return ", ".join(f"{name} = {_describe(value)}" for name, value in self.items())


def _rebuilt(
    views: list[torch.Tensor], storage: torch.UntypedStorage, dtype: torch.dtype | None
) -> dict[int, torch.Tensor]:
    """Copies on `storage`, by the original's id. Views keep their base, since compilers act on that."""
    copies: dict[int, torch.Tensor] = {}

    def rebuild(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            base = private.base_of(tensor)
            if base is not None and _is_plain_view(tensor, base):
                view = rebuild(base).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            else:
                view = view_like(tensor, storage, dtype)
            copies[id(tensor)] = _dressed_as(tensor, view)
        return copies[id(tensor)]

    return {id(tensor): rebuild(tensor) for tensor in views}


def _is_plain_view(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    special = any(x.requires_grad or x.is_conj() or not is_strided(x) for x in (tensor, base))
    return not special and base.dtype is tensor.dtype


def _dressed_as(original: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    if isinstance(original, torch.nn.Parameter):
        view = torch.nn.Parameter(view, requires_grad=False)
    vars(view).update(vars(original))  # engines hang attributes on weights, and Dynamo its marks
    return view.requires_grad_(original.requires_grad)


def _positional_names(function: Any, arguments: Arguments) -> tuple[str, ...] | None:
    if operator := private.operator_of(function):
        names = private.parameter_names(operator)[: len(arguments.args)]
        return tuple(names) if len(names) == len(arguments.args) else None
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        bound = signature.bind_partial(*arguments.args)
    except (TypeError, ValueError):  # a builtin; or the call will fail, and say why
        return None
    names = []
    for name, value in bound.arguments.items():
        starred = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}[{index}]" for index in range(len(value))] if starred else [name]
    return tuple(names)


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)[:40]
    words = f"{dtype_name(value.dtype)}{list(value.shape)}"
    if is_strided(value) and not value.is_contiguous():
        words += f" with strides {list(value.stride())}"
    if is_strided(value) and value.storage_offset():
        words += f" at offset {value.storage_offset()}"
    return words


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def leaves(value: Any, name: str, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each nested value with its path. Lists and all tuples are named alike, as are all mappings."""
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
        return [(f".{each.name}", getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    if callable(value) or len(outer) > _DEEPEST_OBJECT:
        return []
    slots = [slot for slot in getattr(type(value), "__slots__", ()) if not slot.startswith("__")]
    attributes = getattr(value, "__dict__", {}) | {slot: getattr(value, slot, None) for slot in slots}
    inside = [(f".{key}", item) for key, item in attributes.items()]
    found = (leaf for _, item in inside for _, leaf in leaves(item, "", (*outer, id(value))))
    return inside if any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in found) else []
