"""Decides which requests share the next step, and which cache blocks they hold. It computes nothing."""

import random
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphparity.base.inputs import PLAIN
from graphparity.base.serving import Event, Serving
from graphparity_modes.inprocess.row import Row


@dataclass(frozen=True, eq=False)
class Cached:
    """A full block that a later request may take."""

    block: int
    parent: "Cached | None"  # the block before it, in the request that computed both
    tokens: tuple[int, ...]
    generated: bool  # some of its tokens were
    routes: Any = None
    state: Any = None  # of the recurrent layers at its end, if a step ended there
    inputs: object = PLAIN.key  # the key of its request's adapter and images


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
        self._by_block[cached.block] = self._by_content[
            self.key(cached.parent or cached.inputs, cached.tokens)
        ] = cached

    def look_up(self, tokens: Sequence[int], inputs: object = PLAIN.key) -> list[Cached]:
        """The blocks that hold the longest known prefix."""
        found: list[Cached] = []
        for end in range(self.size, len(tokens) + 1, self.size):
            key = self.key(found[-1] if found else inputs, tuple(tokens[end - self.size : end]))
            if key not in self._by_content:
                break
            found.append(self._by_content[key])
        return found

    def key(self, parent: object, tokens: tuple[int, ...]) -> object:
        """The parent of a first block is its request's inputs."""
        return parent, tokens

    def evict(self, block: int) -> None:
        cached = self._by_block.pop(block)
        if self._by_content.get(key := self.key(cached.parent or cached.inputs, cached.tokens)) is cached:
            del self._by_content[key]
        del self._idle[block]
        self._empty.append(block)

    def forget(self) -> None:
        for block in list(self._idle):
            self.evict(block)


@dataclass(eq=False)
class Seat:
    """A request while the scheduler has it."""

    row: Row
    scored: list[Row] = field(default_factory=list)  # positions of its prompt whose logits are wanted
    blocks: list[int] = field(default_factory=list)
    cached: list[Cached] = field(default_factory=list)  # its first blocks, as the pool knows them
    computed: int = 0  # positions in the cache
    decoding: bool = False
    # Since it was last admitted:
    hit: int = 0
    chunks: int = 0
    preempted: bool = False
    events: list[Event] = field(default_factory=list)  # since its last step


class Scheduler:
    def __init__(self, pool: BlockPool, serving: Serving, decode_width: int, recurrent: bool) -> None:
        self.pool, self.serving = pool, serving
        self._decode_width, self._recurrent = decode_width, recurrent
        self.waiting: deque[Seat] = deque()
        self.running: list[Seat] = []  # the oldest first

    def schedule(self) -> dict[Seat, int]:
        """Running requests go first, and the newest gives up its blocks if they need them."""
        plan: dict[Seat, int] = {}
        left, running = self.serving.budget, len(self.running)
        for seat in list(self.running):
            count = self._tokens(seat, left)
            while count and seat in self.running and not self._grow(seat, count):
                self.preempt(self.running.pop())
            if count and seat in self.running:
                plan[seat], left = count, left - count
        while self.waiting and left and len(self.running) >= running:
            self.take_prefix(seat := self.waiting[0])
            if not self._grow(seat, count := self._tokens(seat, left)):
                self.release(seat)
                break
            seat.events += self._hit_events(seat)
            self.running.append(self.waiting.popleft())
            plan[seat], left = count, left - count
        return plan

    def finish(self, seat: Seat) -> None:
        self.running.remove(seat)
        self.release(seat)

    def preempt(self, seat: Seat) -> None:
        seat.events.append(Event.PREEMPTED_IN_DECODE if seat.decoding else Event.PREEMPTED_IN_PREFILL)
        seat.preempted = True
        self.release(seat)
        self.waiting.appendleft(seat)

    def release(self, seat: Seat) -> None:
        self.pool.release(seat.blocks)
        seat.blocks, seat.cached, seat.decoding = [], [], False
        seat.computed = seat.hit = seat.chunks = 0

    def take_prefix(self, seat: Seat) -> None:
        """The last token is always computed, for its logits. A scored prompt needs all of them."""
        found = [] if seat.scored else self.pool.look_up(seat.row.tokens[:-1], seat.row.request.inputs.key)
        while self._recurrent and found and found[-1].state is None:
            found.pop()
        seat.cached, seat.blocks = found, [each.block for each in found]
        seat.computed = seat.hit = len(found) * self.serving.block
        self.pool.hold(seat.blocks)

    def _tokens(self, seat: Seat, left: int) -> int:
        if seat.decoding:
            count = min(self._decode_width, seat.row.request.positions - seat.computed)
            return count if count <= left else 0
        end = len(seat.row.tokens)
        last_edge = (end - 1) // self.serving.block * self.serving.block
        if self._recurrent and self.serving.prefix_cache and seat.computed < last_edge:
            end = last_edge  # a state can be kept only where a step ends
        return min(left, end - seat.computed)

    def _grow(self, seat: Seat, count: int) -> bool:
        needed = self.serving.blocks_for(seat.computed + count) - len(seat.blocks)
        if needed > self.pool.free:
            return False
        for _ in range(needed):
            block, evicted = self.pool.take()
            seat.events += [Event.EVICTION] * evicted
            seat.events += [Event.OUT_OF_ORDER] * (bool(seat.blocks) and block != seat.blocks[-1] + 1)
            seat.blocks.append(block)
        return True

    def _hit_events(self, seat: Seat) -> list[Event]:
        tokens, inputs = seat.row.tokens, seat.row.request.inputs.key
        happened = {
            Event.HIT: True,
            Event.HIT_WHOLE: len(self.pool.look_up(tokens, inputs)) * self.serving.block == len(tokens),
            Event.HIT_GENERATED: any(each.generated for each in seat.cached),
            Event.HIT_IN_USE: any(self.pool.holders[each.block] > 1 for each in seat.cached),
        }
        return [event for event, did in happened.items() if did and seat.hit]
