"""The other caches: a pool of blocks with a table for each slot, and that of a decoder of one's own."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from graphparity.base.serving import Serving
from graphparity_modes.inprocess.cache import PAGED_ATTENTION, SlotCache
from graphparity_modes.machine import private
from graphparity_modes.models.layers import own_decoder, text_config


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


class PagedCache(SlotCache):
    continues_state = True

    def __init__(
        self, config: Any, capacities: Sequence[int], device: torch.device, serving: Serving
    ) -> None:
        self._serving, self.block = serving, serving.block
        super().__init__(config, capacities, device)

    def _place(self, capacities: Sequence[int]) -> int:
        """Each slot starts with shuffled blocks, so that the cache works with no scheduler too."""
        needs = list(map(self._serving.blocks_for, capacities))
        self.blocks = self._serving.blocks or sum(needs)
        shuffled = iter(random.Random(0).sample(range(self.blocks), self.blocks))
        self.tables = torch.zeros(len(needs) + 1, max(needs), dtype=torch.int32, device=self.device)
        for slot, need in enumerate(needs):
            self.assign(slot, list(islice(shuffled, need)))
        self.tables[-1] = self.blocks
        private.keep_address(self.tables)
        return self.blocks * self.block

    def assign(self, slot: int, blocks: Sequence[int]) -> None:
        """The rest of the table keeps what an earlier request left there, as a server's does."""
        self.tables[slot, : len(blocks)] = torch.tensor(blocks, dtype=torch.int32)

    def locate(self, slots: Tensor, positions: Tensor) -> Tensor:
        entries = (positions // self.block).clamp(0, self.tables.shape[1] - 1)
        cells = self.tables[slots].gather(1, entries).long() * self.block + positions % self.block
        return cells.clamp(max=self.spare_cell)

    def pool(self, store: Tensor) -> Tensor:
        """A layer's keys or values as [blocks, block, heads, head size]."""
        return store[: self.spare_cell].view(self.blocks, self.block, *store.shape[1:])


def make_cache(
    model: Any, capacities: Sequence[int], device: torch.device, serving: Serving | None = None
) -> SlotCache:
    if (decoder := own_decoder(model)) is not None:
        return OwnCache(decoder, capacities, device)
    if serving or model.config._attn_implementation == PAGED_ATTENTION:
        return PagedCache(model.config, capacities, device, serving or Serving())
    return SlotCache(model.config, capacities, device)


def unscheduled(serving: Serving | None) -> Serving | None:
    """The same blocks, in a pool that has room for every slot."""
    return serving and Serving(serving.block)
