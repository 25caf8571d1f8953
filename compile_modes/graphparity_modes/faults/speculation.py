"""Faults in the bookkeeping of speculative decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphparity.base.part import Stage
from graphparity_modes.faults.library import Injection, around, fault
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.host import context_of
from graphparity_modes.inprocess.row import Row
from graphparity_modes.inprocess.step import StepFunction
from graphparity_modes.speculation.loop import SpeculativeLoop

_FAMILY = "speculative bookkeeping"


@fault(_FAMILY, needs=Stage.LOOP)
def rejected_token_kept(injection: Injection) -> None:
    """A request's first roll-back stops one short, and leaves a rejected token in the cache."""
    struck: set[int] = set()

    def roll_back(original: Any, loop: SpeculativeLoop, row: Row, rejected: int) -> None:
        has_room = row.request.positions < context
        if injection.fire(rejected and has_room and row.number not in struck):
            struck.add(row.number)
            rejected -= 1
        original(loop, row, rejected)

    context = context_of(injection.model)
    around(SpeculativeLoop, "roll_back", roll_back)


@fault(_FAMILY, needs=Stage.LOOP)
def acceptance_off_by_one(injection: Injection) -> None:
    """After a right proposal, the first wrong one is accepted too."""

    def accept(original: Any, loop: SpeculativeLoop, proposal: Sequence[int], chosen: Sequence[int]) -> int:
        accepted: int = original(loop, proposal, chosen)
        return accepted + injection.fire(0 < accepted < len(proposal))

    around(SpeculativeLoop, "accept", accept)


@fault(_FAMILY, needs=Stage.LOOP)
def proposals_see_ahead(injection: Injection) -> None:
    """The mask among the proposed tokens is not causal."""
    now = {"verifying": False, "has_mask": False}

    def wrap(step: StepFunction, cache: SlotCache) -> StepFunction:
        def run(tokens: Tensor, positions: Tensor, slots: Tensor, span: int, every_position: bool) -> Tensor:
            now["verifying"] = every_position
            return step(tokens, positions, slots, span, every_position)

        return run

    def unmask(value: Any) -> Any:
        if not (now["verifying"] and isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == 1):
            return value
        now["has_mask"], width = True, value.shape[2]
        return torch.cat([value[..., :-width], value[..., -1:, -width:].expand(-1, -1, width, -1)], dim=-1)

    def before(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(unmask(value) for value in args), {name: unmask(value) for name, value in kwargs.items()}

    injection.with_step(wrap)
    for layer in injection.layers:
        layer.register_forward_pre_hook(before, with_kwargs=True)
    injection.fire_on(lambda feeds: now["has_mask"] and any(len(feed.tokens) > 1 for feed in feeds), "decode")


@fault("stop inside an accepted burst", needs=Stage.LOOP)
def burst_passes_stop(injection: Injection) -> None:
    """Only the last token of an accepted burst is looked at for a stop."""

    def until_stop(original: Any, loop: SpeculativeLoop, row: Row, burst: list[int]) -> list[int]:
        injection.fire(original(loop, row, burst) != burst)
        return burst

    around(SpeculativeLoop, "until_stop", until_stop)
