"""Faults in what requests do not share: a conversation's cache, an adapter, an image, a penalty, a seed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphparity.base.inputs import PLAIN, Image
from graphparity.base.workload import Request
from graphparity.mode import Stage
from graphparity_modes.faults.library import Injection, around, fault
from graphparity_modes.inprocess.cache import SlotCache, is_recurrent
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.inputs import IMAGE_ROWS, POSITION_SHIFTS, SlotInputs
from graphparity_modes.inprocess.loop import Sampler
from graphparity_modes.inprocess.row import Feed, Row
from graphparity_modes.models.layers import text_config
from graphparity_modes.serve.scheduler import BlockPool, Scheduler, Seat
from graphparity_modes.serve.server import ServingLoop

_TURNS, _ADAPTERS, _IMAGES = "a kept cache", "adapter bookkeeping", "image bookkeeping"
_sampler_fault = partial(fault, "penalties and seeds", sampled=True)


@fault(_TURNS)
def second_turn_feeds_old_tokens(injection: Injection) -> None:
    """A second turn is fed from its prompt's first token, though the cache holds the first turn."""
    prompts: dict[int, tuple[int, ...]] = {}

    def seat(original: Any, inputs: SlotInputs, request: Request, slot: int, in_use: Any) -> Any:
        prompts[slot] = request.prompt
        return original(inputs, request, slot, in_use)

    def from_the_start(executor: Executor, feeds: Sequence[Feed]) -> list[Feed]:
        injection.fire(any(feed.start for feed in feeds))
        return [replace(feed, tokens=prompts[feed.slot][: len(feed.tokens)]) for feed in feeds]

    around(SlotInputs, "seat", seat)
    injection.with_feeds("prefill", from_the_start)


@fault(_TURNS, needs=Stage.SCHEDULE)
def second_turn_restarts_state(injection: Injection) -> None:
    """A second turn goes on from the first one's keys, and starts the recurrent state from zero."""

    def prepare(original: Any, server: ServingLoop, seat: Seat) -> None:
        original(server, seat)
        goes_on = seat.hit and not seat.chunks and seat.row.request.inputs.conversation
        if injection.fire(goes_on and is_recurrent(text_config(injection.model))):
            server.cache.restore_state(
                seat.row.slot, list(map(torch.zeros_like, server.cache.state_of(seat.row.slot)))
            )

    around(ServingLoop, "prepare", prepare)


@fault(_TURNS)
def reset_cache_keeps_length(injection: Injection) -> None:
    """A cache that is reset for a new conversation keeps its length, so the prompt's start is never fed."""

    def leaves_for(original: Any, before: Row, request: Request) -> Any:
        is_new = request.inputs.conversation not in (0, before.request.inputs.conversation)
        if injection.fire(is_new):
            return min(len(before.tokens), len(request.prompt)) - 1
        return original(before, request)

    around(Row, "leaves_for", leaves_for)


@fault(_ADAPTERS)
def adapter_table_stale(injection: Injection) -> None:
    """An adapter's slot is looked up once, and is still used after a reload has moved it."""
    memo: dict[str, int] = {}

    def slot_of(original: Any, inputs: SlotInputs, name: str, in_use: Collection[str | None]) -> int:
        slot = original(inputs, name, in_use)
        injection.fire(memo.setdefault(name, slot) != slot)
        return memo[name]

    around(SlotInputs, "slot_of", slot_of)


@fault(_ADAPTERS)
def slot_keeps_adapter(injection: Injection) -> None:
    """A request with no adapter gets that of the last request in its cache slot."""
    last: dict[int, str | None] = {}

    def seat(original: Any, inputs: SlotInputs, request: Request, slot: int, in_use: Any) -> Any:
        if injection.fire(not request.inputs.adapter and last.get(slot) in inputs.adapter_slots):
            request = replace(request, inputs=replace(request.inputs, adapter=last[slot]))
        last[slot] = request.inputs.adapter
        return original(inputs, request, slot, in_use)

    around(SlotInputs, "seat", seat)


@fault(_ADAPTERS, needs=Stage.SCHEDULE)
def prefix_ignores_adapter(injection: Injection) -> None:
    """The prefix cache does not tell adapters apart."""
    _leave_out_of_key(injection, 0)


@fault(_IMAGES, needs=Stage.SCHEDULE)
def prefix_ignores_image(injection: Injection) -> None:
    """The prefix cache knows an image by its placeholder tokens alone."""
    _leave_out_of_key(injection, 1)


@fault(_IMAGES)
def image_known_by_size(injection: Injection) -> None:
    """The cache of encoded images takes two of one size for the same."""
    firsts: dict[tuple[int, int], Image] = {}

    def rows_of(original: Any, inputs: SlotInputs, image: Image) -> Any:
        first = firsts.setdefault((image.height, image.width), image)
        injection.fire(first.seed != image.seed)
        return original(inputs, first)

    around(SlotInputs, "rows_of", rows_of)


@fault(_IMAGES, needs=Stage.SCHEDULE)
def chunk_restarts_image(injection: Injection) -> None:
    """A chunk that begins inside an image takes that image's features from their start."""

    def chunk(original: Any, server: ServingLoop, seat: Seat, tokens: int) -> Any:
        for image in seat.row.request.inputs.images:
            if injection.fire(image.start < seat.computed < image.end):
                rows = server.cache.inputs[IMAGE_ROWS][seat.row.slot, seat.computed : image.end]
                rows -= (rows > 0) * (rows[0] - server.executor.inputs.rows_of(image).start)
        return original(server, seat, tokens)

    around(ServingLoop, "chunk", chunk)


@fault(_IMAGES)
def decode_forgets_image_positions(injection: Injection) -> None:
    """Decode counts positions as if the prompt were text, where multimodal RoPE has counted fewer."""

    def forget(executor: Executor, feeds: Sequence[Feed]) -> None:
        cache: SlotCache = executor.cache
        for feed in feeds if POSITION_SHIFTS in cache.inputs else ():
            shifts = cache.inputs[POSITION_SHIFTS][:, feed.slot]
            injection.fire(bool(shifts.any()) and len(feed.tokens) == 1)
            shifts.zero_()

    injection.with_feeds("decode", forget)


@_sampler_fault()
def penalties_on_other_rows(injection: Injection) -> None:
    """Token histories are listed only from the first row that has a penalty, so they move to other rows."""

    def steer(original: Any, sampler: Sampler, logits: Tensor, rows: Sequence[Row]) -> Any:
        first = next(
            (at for at, row in enumerate(rows) if row.request.sampling and row.request.sampling.steers), 0
        )
        injection.fire(first)
        pairs = zip(rows, [*rows[first:], *rows[:first]], strict=True)
        moved = [
            replace(other, request=replace(other.request, sampling=row.request.sampling))
            for row, other in pairs
        ]
        return original(sampler, logits, moved)

    around(Sampler, "steer", steer)


@_sampler_fault()
def penalty_counts_padding(injection: Injection) -> None:
    """A repetition penalty counts what stands in a row's padding, here the longest row's first tokens."""

    def steer(original: Any, sampler: Sampler, logits: Tensor, rows: Sequence[Row]) -> Any:
        longest = max((row.request.prompt for row in rows), key=len)
        padded = [
            (row, longest[: len(longest) - len(row.request.prompt)] + row.request.prompt) for row in rows
        ]
        injection.fire(any(prompt != row.request.prompt for row, prompt in padded))
        return original(
            sampler, logits, [replace(row, request=replace(row.request, prompt=x)) for row, x in padded]
        )

    around(Sampler, "steer", steer)


@_sampler_fault()
def seed_depends_on_batch(injection: Injection) -> None:
    """Beside a row with a top-k, a seeded row's noise falls on other tokens."""

    def noise(original: Any, sampler: Sampler, seed: int, step: int, shape: Any, rows: Sequence[Row]) -> Any:
        is_sorted = any(row.request.sampling and row.request.sampling.top_k for row in rows)
        return original(sampler, seed, step, shape, rows).roll(int(injection.fire(is_sorted)))

    around(Sampler, "seeded_noise", noise)


def _leave_out_of_key(injection: Injection, part: int) -> None:
    def key(original: Any, pool: BlockPool, parent: Any, tokens: Any) -> Any:
        if isinstance(parent, tuple):
            parent = (*parent[:part], PLAIN.key[part], *parent[part + 1 :])
        return original(pool, parent, tokens)

    def take_prefix(original: Any, scheduler: Scheduler, seat: Seat) -> None:
        original(scheduler, seat)
        injection.fire(any(each.inputs != seat.row.request.inputs.key for each in seat.cached))

    around(BlockPool, "key", key)
    around(Scheduler, "take_prefix", take_prefix)
