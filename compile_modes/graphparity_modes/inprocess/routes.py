"""Reads a side's routes. Each step copies them into fixed buffers, as compiled and captured steps can."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphparity.trace import END_OF_EXPERTS, Experts
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.machine import private
from graphparity_modes.models.experts import LONGEST_LIST, as_lists, key_budget, list_length, watch_choice

_UNWRITTEN = -2  # an indexer writes -1
_CHOSEN, _GIVEN = 0, 1  # each buffer has a half for what a router chose, and one for what the experts got


class RouteReader:
    def __init__(self, blocks: Sequence[Any], most_tokens: int, most_positions: int = 0) -> None:
        """The buffers are made in the first pass that follows, which shows how many experts a token gets."""
        self._blocks = blocks
        self._longest = max((list_length(n, most_positions) for n in map(key_budget, blocks) if n), default=0)
        self._rows = most_tokens + 1  # never filled, or a compiler would make a graph for that one size
        self._buffers: list[Any] = [None] * len(blocks)
        self._hooks = [
            hook
            for at, block in enumerate(blocks)
            for hook in watch_choice(
                block, partial(self._store, at, _CHOSEN), partial(self._store, at, _GIVEN)
            )
        ]
        self._by_slot: dict[int, dict[int, Experts]] = {}  # and then by position

    @property
    def places(self) -> tuple[tuple[Any, int], ...]:
        return tuple((self._buffers, at) for at in range(len(self._buffers)))

    def begin(self) -> None:
        """Call it after the first pass. If a block showed no choice there, nothing is read."""
        pairs = zip(self._blocks, self._buffers, strict=True)
        shapes = {buffer.shape for block, buffer in pairs if buffer is not None and not key_budget(block)}
        if any(buffer is None for buffer in self._buffers) or len(shapes) > 1 or self._longest > LONGEST_LIST:
            self.end()

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._buffers = []

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.fill_(_UNWRITTEN)

    def keep(self, feeds: Sequence[Feed], width: int, padded_to: int | None, span: int) -> None:
        """Keep the routes of the step that has just run, if each block showed one for each of its tokens."""
        if not self._buffers:
            return
        shown = (padded_to or len(feeds)) * width
        read = [_taken(*buffer[:, : shown + 1].cpu().numpy()) for buffer in self._buffers]
        whole = all(map(_is_whole, read))
        span = span or max(width, *(feed.start + len(feed.tokens) for feed in feeds))
        for row, feed in enumerate(feeds):
            own = [each[row * width : (row + 1) * width][-len(feed.tokens) :] for each in read]
            routes = self._routes(own, span - feed.start - len(feed.tokens)) if whole else None
            unread = np.full((len(feed.tokens), 1, 1), _UNWRITTEN)
            known = self._by_slot.setdefault(feed.slot, {})
            known.update(enumerate(unread if routes is None else routes, feed.start))

    def _routes(self, choices: list[Any], padding: int) -> Any | None:
        """One row's, as [tokens, layers, k]. An indexer of single tokens counts the columns of `padding`."""
        if not self._longest:
            return np.sort(np.stack(choices, 1))
        pairs = list(zip(self._blocks, choices, strict=True))
        length = 1 + max([self._longest, *(each.shape[1] for block, each in pairs if not key_budget(block))])
        lists = [
            as_lists(each - (0 if hasattr(block, "compress_rate") else padding), length)
            if key_budget(block)
            else np.pad(np.sort(each), ((0, 0), (0, length - each.shape[1])), constant_values=END_OF_EXPERTS)
            for block, each in pairs
        ]
        return None if any(each is None for each in lists) else np.stack(lists, 1)  # type: ignore[arg-type]

    def at(self, slot: int, positions: range) -> dict[int, Experts]:
        known = self._by_slot.get(slot, {})
        return {position: known[position] for position in positions if position in known}

    def restore(self, slot: int, routes: dict[int, Experts]) -> None:
        """Give a slot the routes of positions that it took from a cache."""
        self._by_slot.setdefault(slot, {}).update(routes)

    def of_slot(self, slot: int, positions: int) -> Experts | None:
        known = self._by_slot.get(slot, {})
        if not all(position in known and known[position].min() >= 0 for position in range(positions)):
            return None
        return np.stack([known[position] for position in range(positions)]).astype(np.int16)

    def _store(self, layer: int, half: int, experts: Tensor) -> None:
        if self._buffers[layer] is None:
            with torch.inference_mode(False):  # a patch may have turned it on
                self._buffers[layer] = experts.new_zeros((2, self._rows, experts.shape[1]), dtype=torch.int32)
            private.keep_address(self._buffers[layer])
        buffer = self._buffers[layer]
        if experts.shape[1] == buffer.shape[2] and experts.shape[0] < self._rows:
            buffer[half, : experts.shape[0]].copy_(experts)


def _is_whole(choices: Any) -> bool:
    """Whether they have a row for each of the step's tokens. One more row is read, and must be unwritten."""
    return bool((choices[:-1] != _UNWRITTEN).all() and (choices[-1] == _UNWRITTEN).all())


def _taken(chosen: Any, given: Any) -> Any:
    """What the experts were given counts, unless they got the tokens in pieces or in another order."""
    if not _is_whole(given) or np.array_equal(chosen, given):
        return chosen
    is_shuffled = sorted(np.sort(chosen).tolist()) == sorted(np.sort(given).tolist())
    return chosen if is_shuffled else given
