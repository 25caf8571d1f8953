"""A recorded call, and the memory that it reads and writes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphparity_modes import private


@dataclass(eq=False)
class Buffer:
    """One allocation. A temporary has memory only while a replay needs it."""

    memory: torch.UntypedStorage | None
    lasting: bool


@dataclass(frozen=True, eq=False)
class View:
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool

    def tensor(self) -> torch.Tensor:
        assert self.buffer.memory is not None
        view = torch.empty(0, dtype=self.dtype).set_(
            self.buffer.memory, self.offset, self.shape, self.strides
        )
        return view.conj() if self.conjugate else view


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    reads: list[Buffer]
    makes: list[Buffer | None]  # by output; None for one that aliases something older
    releases: list[Buffer] = field(default_factory=list)

    def replay(self) -> None:
        output = self.function(*_thaw(self.args), **_thaw(self.kwargs))
        for buffer, tensor in zip(self.makes, tensors_in(output), strict=True):
            if buffer is not None and buffer.lasting and buffer.memory is not None:
                buffer.memory.copy_(tensor.untyped_storage())
            elif buffer is not None:
                buffer.memory = tensor.untyped_storage()
        for buffer in self.releases:
            buffer.memory = None


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in private.flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def _thaw(value: Any) -> Any:
    if type(value) is View:
        return value.tensor()
    if type(value) in (list, tuple):
        return type(value)(map(_thaw, value))
    if type(value) is dict:
        return {key: _thaw(item) for key, item in value.items()}
    return value
