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
        return [place for module in self.decoder.modules() for place in _tensors_in(vars(module), seen)]

    def clear(self) -> None:
        """Does nothing: a rotary table may stand beside the keys, and a warm-up writes to the spare slot."""

    def assign(self, slot: int, blocks: Sequence[int]) -> None:
        """Does nothing: a scheduler's blocks only ration the room."""


@dataclass(frozen=True)
class _Inside:
    """A container inside another, looked up anew each time: torch.export leaves copies in a module."""

    outer: Any
    key: Any

    def content(self) -> Any:
        value = self.outer[self.key]
        return value if isinstance(value, list | dict) else vars(value)

    def __getitem__(self, key: Any) -> Any:
        return self.content()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.content()[key] = value


def _tensors_in(container: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    content = container.content() if isinstance(container, _Inside) else container
    if id(content) in seen:
        return
    seen.add(id(content))
    for key, value in list(content.items() if isinstance(content, dict) else enumerate(content)):
        if type(value) is tuple and value and all(isinstance(item, Tensor) for item in value):
            value = content[key] = list(value)  # so that `export` can put its own tensors there
        is_plain_object = hasattr(value, "__dict__") and not (
            callable(value) or isinstance(value, ModuleType)
        )
        if isinstance(value, Tensor):
            yield from [(container, key)] * (not isinstance(value, nn.Parameter))
        elif isinstance(value, list | dict) or is_plain_object:
            yield from _tensors_in(_Inside(container, key), seen)
