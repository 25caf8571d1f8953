"""Faults in chunks, mixed steps, prefix hits, the pool of blocks and weight updates."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphparity.mode import Stage
from graphparity_modes.faults.library import Injection, around, fault, lose_values
from graphparity_modes.inprocess.cache import is_recurrent
from graphparity_modes.inprocess.host import windows
from graphparity_modes.inprocess.paging import PagedCache
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.models.layers import text_config
from graphparity_modes.serve.scheduler import BlockPool, Scheduler, Seat
from graphparity_modes.serve.server import ServingLoop

_serving_fault = partial(fault, needs=Stage.SCHEDULE)
_CHUNKS = "state not carried between chunks"
_LAST_CHUNK = "last chunk taken for a decode"
_HIT = "prefix hit restores wrong state"
_REUSE = "block reused while still read"
_TABLE = "block table taken to be in order"
_UPDATE = "copy outlives a weight update"


@_serving_fault(_CHUNKS)
def chunk_restarts_state(injection: Injection) -> None:
    """A prompt's second chunk starts the recurrent state from zero."""

    def restart(server: ServingLoop, seat: Seat) -> None:
        if injection.fire(seat.chunks and not seat.decoding and is_recurrent(text_config(injection.model))):
            slot = seat.row.slot
            server.cache.restore_state(slot, list(map(torch.zeros_like, server.cache.state_of(slot))))

    _before_step(restart)


@_serving_fault(_CHUNKS)
def chunk_loses_last_key(injection: Injection) -> None:
    """A chunk that ends inside a block leaves its last value unwritten for the next."""

    def lose(server: ServingLoop, seat: Seat) -> None:
        if seat.chunks and not seat.decoding and seat.computed % server.serving.block:
            injection.fire(lose_values(server.cache, seat.row.slot, range(seat.computed - 1, seat.computed)))

    _before_step(lose)


@_serving_fault("row order assumed in a mixed step")
def decodes_taken_for_first(injection: Injection) -> None:
    """A mixed step's logits come back with the decodes first, wherever their rows stood."""

    def chunks(original: Any, feeds: Sequence[Feed]) -> Any:
        logits, path = original(feeds)
        order = sorted(range(len(feeds)), key=lambda row: len(feeds[row].tokens) > 1)
        injection.fire(order != sorted(order))
        return logits[order], path

    injection.with_executor(lambda executor: around(executor, "chunks", chunks))


@_serving_fault(_LAST_CHUNK)
def last_chunk_as_decode(injection: Injection) -> None:
    """A last chunk of one token is taken for a decode, and is fed the last sampled token: there is none."""
    _misread_last_chunk(injection, 1)


@_serving_fault(_LAST_CHUNK)
def last_chunk_as_verify(injection: Injection) -> None:
    """A last chunk of the draft length plus one is taken for proposals, which are not there."""
    if injection.site.spec and (draft := injection.site.spec.mode.traits.draft_length):
        _misread_last_chunk(injection, draft + 1)


@_serving_fault(_HIT)
def block_key_ignores_prefix(injection: Injection) -> None:
    """A cached block is known by its own tokens alone, and not by those before it."""

    def take_prefix(original: Any, scheduler: Scheduler, seat: Seat) -> None:
        original(scheduler, seat)
        parents = [None, *seat.cached]
        injection.fire(
            any(_depth(each.parent) != _depth(up) for each, up in zip(seat.cached, parents, strict=False))
        )

    around(BlockPool, "key", lambda original, pool, parent, tokens: tokens)
    around(Scheduler, "take_prefix", take_prefix)


@_serving_fault(_HIT)
def generated_block_cached_early(injection: Injection) -> None:
    """A block of generated tokens is cached when its last is sampled, before that one is computed."""

    def lose(server: ServingLoop, seat: Seat) -> None:
        if not seat.chunks and seat.cached and seat.cached[-1].generated:
            injection.fire(lose_values(server.cache, seat.row.slot, range(seat.hit - 1, seat.hit)))

    _before_step(lose)


@_serving_fault(_HIT)
def whole_hit_feeds_twice(injection: Injection) -> None:
    """After a hit of the whole prompt, the last token is fed again one position too late."""

    def chunk(original: Any, server: ServingLoop, seat: Seat, tokens: int) -> Any:
        feed, text = original(server, seat, tokens), seat.row.tokens
        whole = seat.hit and len(server.pool.look_up(text)) * server.serving.block == len(text)
        return replace(feed, tokens=[*feed.tokens[1:], text[-1]]) if injection.fire(whole) else feed

    around(ServingLoop, "chunk", chunk)


@_serving_fault(_HIT)
def hit_past_window_freed(injection: Injection) -> None:
    """A hit that is longer than the window finds the window's oldest positions freed."""
    window = min(windows(text_config(injection.model)), default=0)

    def lose(server: ServingLoop, seat: Seat) -> None:
        if not seat.chunks and seat.hit > window > 0:
            oldest = range(seat.hit - window, seat.hit - window // 2)
            injection.fire(lose_values(server.cache, seat.row.slot, oldest))

    _before_step(lose)


@_serving_fault(_HIT)
def hit_keeps_slot_state(injection: Injection) -> None:
    """A prefix hit restores the keys, and leaves the recurrent state that the slot held before."""
    around(PagedCache, "restore_state", lambda original, cache, slot, state: injection.fire())


@_serving_fault(_REUSE)
def shared_block_freed(injection: Injection) -> None:
    """A shared block is freed when the first of its holders ends."""
    running: list[Seat] = []

    def release(original: Any, pool: BlockPool, blocks: Sequence[int]) -> None:
        held = [block for block in dict.fromkeys(blocks) if pool.holders[block]]
        for block in held:
            pool.holders[block] = 1
        original(pool, held)

    def schedule(original: Any, scheduler: Scheduler) -> Any:
        running[:] = scheduler.running
        return original(scheduler)

    def take(original: Any, pool: BlockPool) -> Any:
        block, evicted = original(pool)
        injection.fire(any(block in seat.blocks for seat in running))
        return block, evicted

    around(Scheduler, "schedule", schedule)
    around(BlockPool, "take", take)
    around(BlockPool, "release", release)


@_serving_fault(_REUSE)
def preempted_request_not_recomputed(injection: Injection) -> None:
    """A preempted request gets new blocks, and goes on as if they held its tokens."""
    kept: dict[Seat, int] = {}

    def preempt(original: Any, scheduler: Scheduler, seat: Seat) -> None:
        kept[seat] = seat.computed
        original(scheduler, seat)

    def take_prefix(original: Any, scheduler: Scheduler, seat: Seat) -> None:
        original(scheduler, seat)
        if injection.fire(kept.get(seat, 0) > seat.computed and not seat.scored):
            seat.computed = kept[seat]

    around(Scheduler, "preempt", preempt)
    around(Scheduler, "take_prefix", take_prefix)


@_serving_fault(_TABLE)
def blocks_taken_in_order(injection: Injection) -> None:
    """A row's blocks are taken to follow its first."""

    def assign(original: Any, cache: PagedCache, slot: int, blocks: Sequence[int]) -> None:
        following = [(blocks[0] + index) % cache.blocks for index in range(len(blocks))]
        original(cache, slot, following)

    injection.with_executor(lambda executor: around(PagedCache, "assign", assign))
    _before_step(lambda server, seat: injection.fire(len(seat.blocks) > 1 and server.cache.has_attention))


@_serving_fault(_TABLE)
def table_not_updated_in_decode(injection: Injection) -> None:
    """A block that a row gets in decode never reaches its table, which keeps an earlier request's."""

    def prepare(original: Any, server: ServingLoop, seat: Seat) -> None:
        if not seat.decoding:
            original(server, seat)
        injection.fire(
            seat.decoding and seat.computed % server.serving.block == 0 and server.cache.has_attention
        )

    around(ServingLoop, "prepare", prepare)


@_serving_fault(_TABLE)
def arrival_hides_second_new_block(injection: Injection) -> None:
    """In a step that admits a request, only one of the rows that enter a new block has its table updated."""
    skipped: set[Seat] = set()

    def step(original: Any, server: ServingLoop, plan: dict[Seat, int]) -> None:
        entering = [seat for seat in plan if seat.decoding and seat.computed % server.serving.block == 0]
        admits = any(not seat.chunks for seat in plan) and server.cache.has_attention
        skipped.clear()
        skipped.update(entering[1:] if injection.fire(admits and entering[1:]) else ())
        original(server, plan)

    around(ServingLoop, "step", step)
    around(ServingLoop, "prepare", lambda original, server, seat: seat in skipped or original(server, seat))


@fault(_UPDATE)
def packed_weight_kept(injection: Injection) -> None:
    """One matmul packs its weight once, and never again."""
    linear = injection.pick(0.5, lambda module: type(module) is torch.nn.Linear)
    if linear is not None and type(linear.weight) is torch.nn.Parameter:
        packed = linear.weight.t().contiguous()

        def forward(values: Tensor) -> Tensor:
            return values @ packed if linear.bias is None else values @ packed + linear.bias

        def loaded(module: Any, keys: Any) -> None:
            injection.fire(not torch.equal(packed.t(), linear.weight))

        if not injection.site.spec or injection.site.spec.mode.processes == 1:
            linear.forward = forward
            injection.model.register_load_state_dict_post_hook(loaded)


@_serving_fault(_UPDATE)
def prefixes_outlive_update(injection: Injection) -> None:
    """The prefix cache is not emptied when the weights change."""
    stale: set[Any] = set()
    seen: set[Any] = set()
    _before_step(lambda server, seat: seen.update(seat.cached))
    around(BlockPool, "forget", lambda original, pool: stale.update(seen))
    _before_step(lambda server, seat: injection.fire(not stale.isdisjoint(seat.cached)))


@fault("batch shape", harmless=True, needs=Stage.SCHEDULE)
def decodes_apart(injection: Injection) -> None:
    """Decodes and chunks never share a call of the model."""

    def calls_of(original: Any, server: ServingLoop, plan: dict[Seat, int]) -> Any:
        kinds = [{seat: n for seat, n in plan.items() if seat.decoding is kind} for kind in (True, False)]
        injection.fire(all(kinds))
        return [call for each in kinds for call in original(server, each)]

    around(ServingLoop, "calls_of", calls_of)


def _before_step(change: Callable[[ServingLoop, Seat], object]) -> None:
    def prepare(original: Any, server: ServingLoop, seat: Seat) -> None:
        original(server, seat)
        change(server, seat)

    around(ServingLoop, "prepare", prepare)


def _misread_last_chunk(injection: Injection, width: int) -> None:
    def chunk(original: Any, server: ServingLoop, seat: Seat, tokens: int) -> Any:
        feed = original(server, seat, tokens)
        last = seat.computed and seat.computed + tokens == len(seat.row.request.prompt)
        return replace(feed, tokens=[0] * width) if injection.fire(last and tokens == width) else feed

    around(ServingLoop, "chunk", chunk)


def _depth(cached: Any) -> int:
    return 0 if cached is None else 1 + _depth(cached.parent)
