"""Faults in what the host remembers of requests, and at the edge of a window, block or table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from graphparity_modes.faults.library import Injection, around, fault, lose_values
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.host import landmarks, windows
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.step import forward_parameters
from graphparity_modes.models.layers import text_config

_SHORTEST_CACHED_PREFIX = 8
_OLD_TOKENS_KEPT = 4

_FAMILY = "window or table boundary"
_BLOCK = 128
_TABLE = 1000


@fault("prefill taken for decode")
def prefill_as_decode(injection: Injection) -> None:
    """A prefill as wide as a decode step is taken for one, and sees what its slot held before."""
    used: set[int] = set()
    widths: set[int] = set()

    def prefill(executor: Executor, feeds: Sequence[Feed]) -> Sequence[Feed]:
        slots = {feed.slot for feed in feeds}
        if injection.fire(slots <= used and max(len(feed.tokens) for feed in feeds) in widths):
            feeds = [replace(feed, start=_OLD_TOKENS_KEPT) for feed in feeds]
        used.update(slots)
        return feeds

    injection.with_feeds("prefill", prefill)
    injection.with_feeds("decode", lambda _, feeds: widths.add(max(len(feed.tokens) for feed in feeds)))


@fault("state left by an earlier call")
def prefix_hit_too_long(injection: Injection) -> None:
    """A prefix cache serves one token more than two prompts share."""
    seen: list[Sequence[int]] = []

    def overreach(feed: Feed) -> Feed:
        for earlier in seen:
            pairs = zip(earlier, feed.tokens, strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            if injection.fire(_SHORTEST_CACHED_PREFIX <= shared < min(len(earlier), len(feed.tokens))):
                return replace(feed, tokens=[*earlier[: shared + 1], *feed.tokens[shared + 1 :]])
        return feed

    def prefill(executor: Executor, feeds: Sequence[Feed]) -> Sequence[Feed]:
        served = [overreach(feed) for feed in feeds]
        seen.extend(feed.tokens for feed in feeds)
        return served

    injection.with_feeds("prefill", prefill)


@fault("state left by an earlier call")
def repeat_hits_evicted_cache(injection: Injection) -> None:
    """A prompt that was seen before counts as cached, though its last entry has been evicted."""
    seen: set[tuple[int, ...]] = set()

    def change(executor: Executor) -> None:
        def prefill(original: Any, feeds: Sequence[Feed]) -> Any:
            output = original(feeds)
            for feed in feeds:
                if (length := len(feed.tokens)) >= _SHORTEST_CACHED_PREFIX and tuple(feed.tokens) in seen:
                    injection.fire(lose_values(executor.cache, feed.slot, range(length - 1, length)))
            seen.update(tuple(feed.tokens) for feed in feeds)
            return output

        around(executor, "prefill", prefill)

    injection.with_executor(change)


@fault("rows remapped when one ends")
def slots_not_compacted(injection: Injection) -> None:
    """When a row ends, later rows move up, and their slots do not move with them."""
    slots: list[int] = []

    def prefill(executor: Executor, feeds: Sequence[Feed]) -> None:
        slots[:] = [feed.slot for feed in feeds]

    def decode(executor: Executor, feeds: Sequence[Feed]) -> Sequence[Feed]:
        moved = [replace(feed, slot=slot) for feed, slot in zip(feeds, slots, strict=False)] or list(feeds)
        injection.fire(moved != list(feeds))
        return moved

    injection.with_feeds("prefill", prefill)
    injection.with_feeds("decode", decode)


@fault("wrong token emitted")
def runner_up_emitted(injection: Injection) -> None:
    """In a batch of three, the last row emits its second-best token; the log-probabilities are right."""

    def sample(original: Any, logits: Tensor) -> Any:
        tokens = original(logits)
        if injection.fire(len(tokens) == 3):
            tokens[-1] = int(logits[-1].topk(2).indices[1])
        return tokens

    around(readout, "sample", sample)


@fault(_FAMILY)
def window_off_by_one(injection: Injection) -> None:
    """The sliding window is one token too wide."""
    config = text_config(injection.model)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if (window := getattr(config, "sliding_window", None)) and "sliding_attention" in kinds:
        config.sliding_window = window + 1
        injection.fire_on(lambda feeds: _furthest(feeds) >= window)


@fault(_FAMILY)
def new_block_lost(injection: Injection) -> None:
    """What decode writes first into a new block of 128 positions is lost."""
    prompt_ends = injection.track_prompt_ends()

    def decode(executor: Executor, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            if (first := (feed.start - 1) // _BLOCK * _BLOCK) >= prompt_ends[feed.slot]:
                injection.fire(lose_values(executor.cache, feed.slot, range(first, first + 1)))

    injection.with_feeds("decode", decode)


@fault(_FAMILY)
def position_table_too_short(injection: Injection) -> None:
    """Positions are clamped to a table of 1,000."""
    _change_positions(injection, lambda positions: positions.clamp(max=_TABLE - 1), from_position=_TABLE)


@fault(_FAMILY)
def decode_position_off_by_one(injection: Injection) -> None:
    """Decode uses the position before the right one."""
    _change_positions(injection, lambda p: (p - 1).clamp(min=0) if p.shape[1] == 1 else p, None)
    if "position_ids" in forward_parameters(injection.model):
        injection.fire_on(lambda feeds: all(len(feed.tokens) == 1 for feed in feeds), "decode")


@fault(_FAMILY, half_only=True)
def positions_in_half_precision(injection: Injection) -> None:
    """Positions pass through the model's dtype, which cannot count that far."""
    dtype = injection.dtype
    exact = round(2 / torch.finfo(dtype).eps)
    _change_positions(injection, lambda p: torch.minimum(p, p.to(dtype).long()), from_position=exact + 1)


@fault("table chosen once for a call")
def far_row_rescales_near_ones(injection: Injection) -> None:
    """Once any row passes a position that the config names, the rows before it get halved positions."""
    config = text_config(injection.model)
    if edge := min((*landmarks(config), *windows(config)), default=0):

        def rescale(positions: Tensor) -> Tensor:
            near = positions[:, -1:] < edge
            return torch.where(near & ~near.all(), positions // 2, positions)

        _change_positions(injection, rescale, None)
        if "position_ids" in forward_parameters(injection.model):
            injection.fire_on(lambda feeds: len({_furthest([feed]) < edge for feed in feeds}) > 1)


def _change_positions(
    injection: Injection, change: Callable[[Tensor], Tensor], from_position: int | None
) -> None:
    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {**kwargs, "position_ids": change(kwargs["position_ids"])}

    if "position_ids" in forward_parameters(injection.model):
        injection.model.register_forward_pre_hook(before, with_kwargs=True)
        if from_position is not None:
            injection.fire_on(lambda feeds: _furthest(feeds) >= from_position)


def _furthest(feeds: Sequence[Feed]) -> int:
    return max(feed.start + len(feed.tokens) - 1 for feed in feeds)
