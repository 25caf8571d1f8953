"""Decides which requests share the next step, and with how many tokens. It computes nothing."""

from collections import deque
from dataclasses import dataclass, field

from graphparity.base.serving import Event, Serving
from graphparity_modes.inprocess.row import Row
from graphparity_modes.serve.pool import BlockPool, Cached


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
        found = [] if seat.scored else self.pool.look_up(seat.row.tokens[:-1])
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
        tokens = seat.row.tokens
        happened = {
            Event.HIT: True,
            Event.HIT_WHOLE: len(self.pool.look_up(tokens)) * self.serving.block == len(tokens),
            Event.HIT_GENERATED: any(each.generated for each in seat.cached),
            Event.HIT_IN_USE: any(self.pool.holders[each.block] > 1 for each in seat.cached),
        }
        return [event for event, did in happened.items() if did and seat.hit]
