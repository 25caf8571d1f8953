"""Faults at the edge of a window, a block or a table of positions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphparity_modes.faults.library import Injection, fault, lose_values
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.positions import landmarks, windows
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.step import forward_parameters
from graphparity_modes.models.layers import text_config

_FAMILY = "window or table boundary"
_BLOCK = 128
_TABLE = 1000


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
