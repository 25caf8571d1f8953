"""The paged cache: a pool of blocks, and for each slot a table of the blocks that it holds."""

import random
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from graphparity.base.serving import Serving
from graphparity_modes.inprocess.cache import PAGED_ATTENTION, SlotCache
from graphparity_modes.inprocess.own_cache import OwnCache
from graphparity_modes.machine import private
from graphparity_modes.models.layers import own_decoder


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
