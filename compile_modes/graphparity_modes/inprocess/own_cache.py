"""The cache of a decoder of one's own. It allocates and writes it; we only find its tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.machine import private
from graphparity_modes.models.layers import text_config


class OwnCache(SlotCache):
    def __init__(self, decoder: Any, capacities: Sequence[int], device: torch.device) -> None:
        super().__init__(text_config(decoder), capacities, device)
        self.decoder = decoder
        with torch.inference_mode(False), torch.no_grad():  # a patch may have turned the first on
            decoder.allocate(self.spare_slot + 1, min(max(capacities), decoder.context))
        for tensor in self.tensors:
            private.keep_address(tensor)

    @property
    def places(self) -> list[tuple[Any, Any]]:
        """Every tensor that is no parameter, since any of them may be the cache."""
        seen: set[int] = set()
        return [place for m in self.decoder.modules() for place in _tensors_in(vars(m), vars(m), seen)]

    def clear(self) -> None:
        """Does nothing: a rotary table may stand beside the keys, and a warm-up writes to the spare slot."""

    def assign(self, slot: int, blocks: Sequence[int]) -> None:
        """Does nothing: a scheduler's blocks only ration the room."""


@dataclass(frozen=True)
class _Inside:
    """A container inside another, looked up anew each time: torch.export leaves copies in a module."""

    outer: Any
    key: Any

    def __getitem__(self, key: Any) -> Any:
        return _members(self.outer[self.key])[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        whole = self.outer[self.key]
        if isinstance(whole, tuple):
            items = (*whole[:key], value, *whole[key + 1 :])
            self.outer[self.key] = getattr(whole, "_make", tuple)(items)
        elif isinstance(whole, list | dict):
            whole[key] = value
        else:
            object.__setattr__(whole, key, value)  # a dataclass may be frozen


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if callable(value) or isinstance(value, ModuleType):
        return {}
    slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def _tensors_in(container: Any, content: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    seen.add(id(content))
    for key, value in _members(content).items():
        if isinstance(value, Tensor):
            yield from [(container, key)] * (not isinstance(value, nn.Parameter))
        elif id(value) not in seen:
            yield from _tensors_in(_Inside(container, key), value, seen)
