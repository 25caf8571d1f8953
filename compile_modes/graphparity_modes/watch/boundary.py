"""What crosses a module's boundary: which tensors, under which keys, and one vector of each for a token."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphparity.workloads.sample import ModelCall

Key = tuple[int | str, ...]  # an argument's place or name, then its place in a tuple
MAIN: Key = ()  # the first tensor, however it is passed

ModuleInputs = tuple[tuple[Any, ...], dict[str, Any]]


def hook_input(module: torch.nn.Module, see: Callable[[ModuleInputs], ModuleInputs | None]) -> Any:
    """Hook a module's input outside its other hooks, since one of those may be the fault."""
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: see((args, kwargs)), prepend=True, with_kwargs=True
    )


def hook_output(module: torch.nn.Module, see: Callable[[Any], Any]) -> Any:
    """Hook its output, likewise."""
    return module.register_forward_hook(lambda _, args, output: see(output))


def input_tensors(arguments: ModuleInputs) -> dict[Key, Tensor]:
    """The first tensor, and any other but a mask, whose form depends on the attention kernel."""
    found = dict(_tensors(arguments))
    first = next((key for key in found if len(key) == 1), None)
    others = {key: tensor for key, tensor in found.items() if key != first and _is_plain_data(tensor)}
    return others if first is None else {MAIN: found[first], **others}


def with_inputs(arguments: ModuleInputs, new: Mapping[Key, Tensor]) -> ModuleInputs:
    first = next((key for key, _ in _tensors(arguments) if len(key) == 1), MAIN)
    placed = {key or first: tensor for key, tensor in new.items()}

    def put(name: int | str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(placed.get((name, place), item) for place, item in enumerate(value))
        return placed.get((name,), value)

    args, kwargs = arguments
    return tuple(put(*each) for each in enumerate(args)), {name: put(name, v) for name, v in kwargs.items()}


def outputs_of(output: Any) -> dict[int, Tensor]:
    """The floating-point results, by place. Experts come in any order, so their shares are left out."""
    items = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if type(output) in (tuple, list)
        else [output]
    )
    found = {place: item for place, item in enumerate(items) if isinstance(item, Tensor)}
    choices = {tensor.shape for tensor in found.values() if not tensor.is_floating_point()}
    return {p: t for p, t in found.items() if t.shape not in choices and (p == 0 or _is_plain_data(t))}


def with_output(output: Any, place: int, new: Tensor) -> Any:
    if isinstance(output, dict):
        output[list(output)[place]] = new
        return output
    return new if isinstance(output, Tensor) else type(output)([*output[:place], new, *output[place + 1 :]])


def _tensors(arguments: ModuleInputs) -> Iterator[tuple[Key, Tensor]]:
    named: list[tuple[int | str, Any]] = [*enumerate(arguments[0]), *arguments[1].items()]
    for name, value in named:
        if isinstance(value, Tensor):
            yield (name,), value
        elif type(value) is tuple:
            yield from (((name, place), item) for place, item in enumerate(value) if isinstance(item, Tensor))


def _is_plain_data(tensor: Tensor) -> bool:
    return tensor.ndim <= 3 and tensor.dtype is not torch.bool


@dataclass(frozen=True)
class Tokens:
    """The real tokens of a call, row by row. Padding is neither read nor written."""

    call: ModelCall

    @cached_property
    def _real(self) -> Tensor:  # [B, T]
        lengths = torch.tensor([len(piece.tokens) for piece in self.call.pieces])
        return torch.arange(int(lengths.max()), 0, -1) <= lengths[:, None]

    @cached_property
    def _padded(self) -> bool:
        return not self._real.all()

    def places(self, count: int) -> list[tuple[int, int]]:
        """The request and position of each of `count` vectors: every token's, or else each row's last."""
        rows = [[(p.request, p.start + i) for i in range(len(p.tokens))] for p in self.call.pieces]
        return [row[-1] for row in rows] if count == len(rows) else [place for row in rows for place in row]

    def read(self, tensor: Tensor) -> Tensor | None:
        """As [tokens, width], if the tensor has a vector for each token or for each row's last."""
        if (view := self._view(tensor)) is None:
            return None
        vectors = view[self._real[:, -view.shape[1] :]] if self._padded else view.flatten(0, 1)
        return vectors.reshape(len(vectors), -1)

    def written(self, tensor: Tensor, vectors: Tensor) -> Tensor:
        """A copy of a tensor that `read` can read, with these vectors in it."""
        view = self._view(tensor := tensor.clone())
        assert view is not None
        if self._padded:
            view[self._real[:, -view.shape[1] :]] = vectors.to(tensor).view(-1, *view.shape[2:])
        else:
            view.copy_(vectors.reshape(view.shape))
        return tensor

    def _view(self, tensor: Tensor) -> Tensor | None:
        (rows, width), shape = self._real.shape, tensor.shape
        if tensor.ndim < 2 or not tensor.numel() or tensor.is_complex():
            return None
        if shape[:2] == (rows, width) or (tensor.ndim == 3 and shape[:2] == (rows, 1)):
            return tensor
        if shape[0] == rows * width:
            return tensor.view(rows, width, *shape[1:])
        return tensor.transpose(1, 2) if tensor.ndim == 4 and (shape[0], shape[2]) == (rows, width) else None
