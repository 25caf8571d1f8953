"""Reads a side's routes. Each step copies them into fixed buffers, as compiled and captured steps can."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphparity.base.routes import Experts
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.machine import private
from graphparity_modes.models.experts import watch_choice

_UNWRITTEN = -1


class RouteReader:
    def __init__(self, blocks: Sequence[Any], most_tokens: int) -> None:
        """The buffers are made in the first pass that follows, which shows how many experts a token gets."""
        self._rows = most_tokens + 1  # never filled, or a compiler would make a graph for that one size
        self._buffers: list[Any] = [None] * len(blocks)
        self._hooks = [
            hook for at, block in enumerate(blocks) for hook in watch_choice(block, partial(self._store, at))
        ]
        self._by_slot: dict[int, dict[int, Experts]] = {}  # and then by position

    @property
    def places(self) -> tuple[tuple[Any, int], ...]:
        return tuple((self._buffers, at) for at in range(len(self._buffers)))

    def begin(self) -> None:
        """Call it after the first pass. If a block showed no choice there, nothing is read."""
        shapes = {None if buffer is None else buffer.shape for buffer in self._buffers}
        if None in shapes or len(shapes) > 1:
            self.end()

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._buffers = []

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.fill_(_UNWRITTEN)

    def keep(self, feeds: Sequence[Feed], width: int, padded_to: int | None) -> None:
        """Keep the routes of the step that has just run, if each block showed one for each of its tokens."""
        if not self._buffers:
            return
        shown = (padded_to or len(feeds)) * width
        read = torch.stack([buffer[: shown + 1] for buffer in self._buffers], 1).sort().values.cpu().numpy()
        whole = (read[:shown] != _UNWRITTEN).all() and (read[shown:] == _UNWRITTEN).all()
        for row, feed in enumerate(feeds):
            known = self._by_slot.setdefault(feed.slot, {})
            own = read[row * width : (row + 1) * width][-len(feed.tokens) :]
            known.update(enumerate(own if whole else np.full_like(own, _UNWRITTEN), feed.start))

    def at(self, slot: int, positions: range) -> dict[int, Experts]:
        known = self._by_slot.get(slot, {})
        return {position: known[position] for position in positions if position in known}

    def restore(self, slot: int, routes: dict[int, Experts]) -> None:
        """Give a slot the routes of positions that it took from a cache."""
        self._by_slot.setdefault(slot, {}).update(routes)

    def of_slot(self, slot: int, positions: int) -> Experts | None:
        known = self._by_slot.get(slot, {})
        if not all(position in known for position in range(positions)):
            return None
        experts = np.stack([known[position] for position in range(positions)]).astype(np.int16)
        return experts if experts.min() >= 0 else None

    def _store(self, layer: int, experts: Tensor) -> None:
        if self._buffers[layer] is None:
            with torch.inference_mode(False):  # a patch may have turned it on
                self._buffers[layer] = experts.new_zeros((self._rows, experts.shape[1]), dtype=torch.int32)
            private.keep_address(self._buffers[layer])
        buffer = self._buffers[layer]
        if experts.shape[1] == buffer.shape[1] and experts.shape[0] < self._rows:
            buffer[: experts.shape[0]].copy_(experts)
