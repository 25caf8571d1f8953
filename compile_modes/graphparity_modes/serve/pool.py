"""The pool of cache blocks: who holds each, and which prefix it can serve."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Cached:
    """A full block that a later request may take."""

    block: int
    parent: "Cached | None"  # the block before it, in the request that computed both
    tokens: tuple[int, ...]
    generated: bool  # some of its tokens were
    routes: Any = None
    state: Any = None  # of the recurrent layers at its end, if a step ended there


class BlockPool:
    def __init__(self, count: int, size: int, seed: int) -> None:
        self.count, self.size = count, size
        self.holders = [0] * count
        self._draw = random.Random(seed)
        self._empty = list(range(count))
        self._idle: dict[int, None] = {}  # cached, and held by none; the longest idle first
        self._by_block: dict[int, Cached] = {}
        self._by_content: dict[object, Cached] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> tuple[int, bool]:
        """A free block, which keeps whatever was written to it, and whether a cached prefix had to go."""
        if evicts := not self._empty:
            self.evict(next(iter(self._idle)))
        block = self._empty.pop(self._draw.randrange(len(self._empty)))
        self.holders[block] = 1
        return block, evicts

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.holders[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlasts its end
            self.holders[block] -= 1
            if not self.holders[block] and block in self._by_block:
                self._idle[block] = None
            elif not self.holders[block]:
                self._empty.append(block)

    def offer(self, cached: Cached) -> None:
        self._by_block[cached.block] = self._by_content[self.key(cached.parent, cached.tokens)] = cached

    def look_up(self, tokens: Sequence[int]) -> list[Cached]:
        """The blocks that hold the longest known prefix."""
        found: list[Cached] = []
        for end in range(self.size, len(tokens) + 1, self.size):
            key = self.key(found[-1] if found else None, tuple(tokens[end - self.size : end]))
            if key not in self._by_content:
                break
            found.append(self._by_content[key])
        return found

    def key(self, parent: Cached | None, tokens: tuple[int, ...]) -> object:
        return parent, tokens

    def evict(self, block: int) -> None:
        cached = self._by_block.pop(block)
        if self._by_content.get(key := self.key(cached.parent, cached.tokens)) is cached:
            del self._by_content[key]
        del self._idle[block]
        self._empty.append(block)

    def forget(self) -> None:
        for block in list(self._idle):
            self.evict(block)
