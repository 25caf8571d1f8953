"""Runs batches through the scheduler. The pool and its cached prefixes live on from batch to batch."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, cast

from torch import Tensor

from graphparity.base.serving import PAGED, Event, Serving
from graphparity.base.workload import Batch, Workload
from graphparity.errors import UsageError
from graphparity.mode import Part
from graphparity.runner import Facts
from graphparity.trace import Experts, Path
from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.loop import BatchByBatch, PlainLoop
from graphparity_modes.inprocess.paging import PagedCache
from graphparity_modes.inprocess.row import Feed, Row
from graphparity_modes.inprocess.site import Site
from graphparity_modes.serve.narrator import Narrator
from graphparity_modes.serve.scheduler import BlockPool, Cached, Scheduler, Seat

_CROWDED_SHARE = 2 / 3  # of the blocks that a crowded batch would fill


class SharedCall:
    """Stands in for the executor, so that a loop decodes as ever."""

    def __init__(
        self,
        executor: Executor,
        slots: Sequence[int],
        chunks: Sequence[Feed],
        decode_width: int,
        scored: bool,
    ) -> None:
        self._executor, self._slots, self._chunks = executor, slots, chunks
        self.decode_only = not scored and all(len(feed.tokens) <= decode_width for feed in chunks)
        # A short chunk goes through the decode graph, as in a server.
        self._run = executor.decode if self.decode_only else executor.score if scored else executor.chunks
        self.of_chunks: dict[int, tuple[Tensor, Path]] = {}  # by slot: logits that end at its last token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def decode(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        if self.of_chunks:  # a loop may decode more than once
            return self._executor.decode(feeds)
        rows = sorted([*feeds, *self._chunks], key=lambda feed: self._slots.index(feed.slot))
        logits, path = self._run(rows)
        places = {feed.slot: row for row, feed in enumerate(rows)}
        self.of_chunks = {feed.slot: (logits[places[feed.slot]], path) for feed in self._chunks}
        return logits[[places[feed.slot] for feed in feeds]], path


class ServingLoop(BatchByBatch):
    def __init__(self, facts: Facts, part: Part, serving: Serving, site: Site) -> None:
        super().__init__(facts)
        self.serving = replace(serving, prefix_cache=False) if facts.own_cache else serving
        self._counts = site.counts(part)
        self._seed = site.spec.case.seed if site.spec else 0
        self._calls = count()
        self._routes_before: dict[Seat, dict[int, Experts]] = {}  # of preempted requests

    def lay_out(self, layout: Layout, workload: Workload) -> Layout:
        needs = [self._needs(batch) for batch in workload.batches]
        blocks, largest = self.serving.blocks or max(map(sum, needs)), max(map(max, needs))
        if blocks < largest:
            raise UsageError(f"one request needs {largest} blocks, and serve has {blocks}; give it more")
        self.pool = BlockPool(blocks, self.serving.block, self._seed)
        self._counts["blocks"] = blocks
        return replace(
            layout,
            serving=replace(self.serving, blocks=blocks),
            most_tokens=most_tokens(workload, self.serving),
        )

    def forget(self) -> None:
        self.pool.forget()

    def run(self, executor: Executor, loop: PlainLoop, batch: Batch, rows: Sequence[Row]) -> None:
        self.executor, self.cache, self._loop = executor, cast(PagedCache, executor.cache), loop
        self._narrator = Narrator(self.serving.block, self.facts.windows, loop.decode_width)
        self._scheduler = scheduler = Scheduler(
            self.pool, self.serving, loop.decode_width, self.facts.recurrent
        )
        coming = [
            Seat(rows[place], [row for row in rows if batch.scored and row.slot == rows[place].slot])
            for place in batch.rows
        ]
        order, tick = random.Random(self._seed), 0
        with self._crowding(batch):
            while coming or scheduler.waiting or scheduler.running:
                for seat in [seat for seat in coming if seat.row.request.arrives <= tick]:
                    seat.events += [Event.LATE_ARRIVAL] * bool(scheduler.running)
                    scheduler.waiting.append(coming.pop(coming.index(seat)))
                plan, tick = scheduler.schedule(), tick + 1
                for call in self.calls_of(dict(order.sample(list(plan.items()), len(plan)))):
                    self.step(call)
                for seat in (seat for seat in plan if seat.row.ended):
                    scheduler.finish(seat)

    def calls_of(self, plan: dict[Seat, int]) -> list[dict[Seat, int]]:
        calls: dict[object, dict[Seat, int]] = {}
        for seat, tokens in plan.items():
            calls.setdefault(self._shared_in_a_call(seat, tokens), {})[seat] = tokens
        return list(calls.values())

    def _shared_in_a_call(self, seat: Seat, tokens: int) -> object:
        """What all rows of one call must have in common."""
        if not self.facts.ragged:  # and rows that speculate may each propose another number
            return seat if self._loop.decode_width > 1 else (seat.computed, tokens)
        return tokens if self.facts.recurrent else None  # such a layer would take padding for tokens

    def step(self, plan: dict[Seat, int]) -> None:
        stories = {seat: self._narrator.story(seat, plan) for seat in plan}
        known = {row.number: len(row.steps) for seat in plan for row in seat.scored or [seat.row]}
        for seat in plan:
            seat.events += self._narrator.events(seat, plan)
            self.prepare(seat)
        chunks = {seat: self.chunk(seat, tokens) for seat, tokens in plan.items() if not seat.decoding}
        slots, scored = [seat.row.slot for seat in plan], any(seat.scored for seat in plan)
        call = SharedCall(self.executor, slots, list(chunks.values()), self._loop.decode_width, scored)
        if decoding := [seat.row for seat in plan if seat.decoding]:
            self._loop.decode(cast(Executor, call), decoding)
        else:
            call.decode([])
        tick, unreal = next(self._calls), PAGED if self.facts.own_cache else ()
        for seat, tokens in plan.items():
            if seat in chunks:
                self._read_chunk(seat, tokens, call)
            else:
                seat.computed = len(seat.row.tokens) - 1
            self.offer_blocks(seat)
            for row in seat.scored or [seat.row]:
                for at in range(known[row.number], len(row.steps)):
                    events, seat.events = tuple(str(e) for e in seat.events if e not in unreal), []
                    told = replace(row.steps[at].path, events=events, story=stories[seat])
                    path = replace(told, tick=tick, decode_only=call.decode_only)
                    row.steps[at] = replace(row.steps[at], path=path)

    def chunk(self, seat: Seat, tokens: int) -> Feed:
        return Feed(seat.row.tokens[seat.computed : seat.computed + tokens], seat.computed, seat.row.slot)

    def prepare(self, seat: Seat) -> None:
        """Give its slot its blocks and, after a prefix hit, all else that computing the prefix would have."""
        slot = seat.row.slot
        self.cache.assign(slot, seat.blocks)
        if seat.chunks:
            return
        in_use = {each.row.request.inputs.adapter for each in self._scheduler.running}
        if self.executor.inputs.seat(seat.row.request, slot, in_use) and len(self._scheduler.running) > 1:
            seat.events.append(Event.ADAPTER_LOADED)
        if seat.row.steps:
            before = self.executor.routes.at(slot, range(len(seat.row.tokens) - 1))
            self._routes_before.setdefault(seat, before)
        for cached in seat.cached:
            self.executor.routes.restore(slot, cached.routes)
        if seat.hit and self.facts.recurrent:
            self.cache.restore_state(slot, seat.cached[-1].state)

    def offer_blocks(self, seat: Seat) -> None:
        """Let later requests take each block that this step has filled."""
        size, row = self.serving.block, seat.row
        for index in range(len(seat.cached), seat.computed // size) if self.serving.prefix_cache else ():
            positions = range(index * size, (index + 1) * size)
            cached = Cached(
                seat.blocks[index],
                parent=seat.cached[-1] if seat.cached else None,
                tokens=tuple(row.tokens[positions.start : positions.stop]),
                generated=positions.stop > len(row.request.prompt),
                routes=self.executor.routes.at(row.slot, positions),
                state=self.cache.state_of(row.slot) if positions.stop == seat.computed else None,
                inputs=row.request.inputs.key,
            )
            seat.cached.append(cached)
            self.pool.offer(cached)

    def _read_chunk(self, seat: Seat, tokens: int, call: SharedCall) -> None:
        logits, path = call.of_chunks[seat.row.slot]
        seat.computed, seat.chunks = seat.computed + tokens, seat.chunks + 1
        if not seat.scored and seat.computed == len(seat.row.tokens):
            seat.decoding = True
            self._mark_other_routes(seat)
            self._loop.admit(self.executor, [seat.row])
        for row in seat.scored or [seat.row]:
            if not row.ended and (back := seat.computed - len(row.tokens)) >= 0:
                own = logits[-1 - back][None]
                self._loop.emit([row], own, self._loop.choose([row], own), path)

    def _mark_other_routes(self, seat: Seat) -> None:
        """The oracle follows the last routes of a recomputed request, so it cannot judge steps on others."""
        row, before = seat.row, self._routes_before.pop(seat, {})
        now = self.executor.routes.at(row.slot, range(len(before)))
        moved = [position for position, experts in before.items() if (experts != now[position]).any()]
        for at in range(max(0, min(moved) - len(row.request.prompt) + 1), len(row.steps)) if moved else ():
            row.steps[at] = replace(row.steps[at], path=replace(row.steps[at].path, other_routes=True))

    def _needs(self, batch: Batch) -> list[int]:
        return [self.serving.blocks_for(request.positions) for request in batch.rows.values()]

    @contextmanager
    def _crowding(self, batch: Batch) -> Iterator[None]:
        """Keep blocks from a crowded batch, as other traffic would, unless the user has sized the pool."""
        needs = self._needs(batch)
        room = max(*needs, math.ceil(_CROWDED_SHARE * sum(needs)))
        crowded = batch.crowded and not self.serving.blocks
        withheld = [self.pool.take()[0] for _ in range(self.pool.count - room if crowded else 0)]
        yield
        self.pool.release(withheld)


def most_tokens(workload: Workload, serving: Serving) -> int:
    """The most tokens of one step, with its padding."""
    widest = (min(serving.budget, max(r.positions for r in batch.requests)) for batch in workload.batches)
    return max(len(batch.rows) * width for batch, width in zip(workload.batches, widest, strict=True))
