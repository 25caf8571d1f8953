"""Faults in the rows that fill a batch up to its bucket."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphparity.base.part import Stage
from graphparity_modes.faults.library import Injection, around, fault
from graphparity_modes.graph.buckets import BucketedGraphs, Captured
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.step import StepFunction

_SLOTS = 2  # the place of `slots` among a step's arguments


@fault("padding writes to live cache", needs=Stage.CAPTURE)
def padding_in_first_slot(injection: Injection) -> None:
    """Padding rows use slot 0."""
    _after_padding(injection, lambda graph, rows: graph.inputs[_SLOTS][rows:].zero_())


@fault("padding writes to live cache", needs=Stage.CAPTURE)
def padding_in_last_slot(injection: Injection) -> None:
    """Padding rows use slot -1, which is the last real one."""
    _after_padding(injection, lambda graph, rows: graph.inputs[_SLOTS][rows:].sub_(1))


@fault("padding keeps old data", needs=Stage.CAPTURE)
def stale_padding(injection: Injection) -> None:
    """Padding rows are not reset before a replay."""

    def fill(original: Any, graphs: BucketedGraphs, graph: Captured, arguments: Any, rows: int) -> None:
        for buffer, value in zip(graph.inputs, arguments, strict=True):
            if isinstance(buffer, Tensor):
                buffer[:rows] = value
        injection.fire((graph.inputs[_SLOTS][rows:] != graph.padding[_SLOTS]).any())

    around(BucketedGraphs, "fill", fill)


@fault("padding leaks across rows", needs=Stage.CAPTURE)
def padding_in_scale(injection: Injection) -> None:
    """A per-tensor scale is taken over the padded batch, and undone with that of the live rows."""

    def rescale(logits: Tensor, live: Tensor) -> Tensor:
        size = logits.float().abs().mean(dim=(1, 2), keepdim=True)
        return logits * (size.mean() * live.sum() / (size * live).sum().clamp(min=1e-6)).to(logits.dtype)

    _across_rows(injection, rescale)


@fault("padding leaks across rows", needs=Stage.CAPTURE)
def padding_holds_nan(injection: Injection) -> None:
    """Padding rows hold NaN, and a reduction masks them by multiplying with zero."""
    _across_rows(injection, lambda logits, live: logits + (torch.where(live, logits, torch.nan) * 0).sum(0))


def _after_padding(injection: Injection, change: Callable[[Captured, int], object]) -> None:
    def fill(original: Any, graphs: BucketedGraphs, graph: Captured, arguments: Any, rows: int) -> None:
        original(graphs, graph, arguments, rows)
        if injection.fire(rows < len(graph.output)):
            change(graph, rows)

    around(BucketedGraphs, "fill", fill)


def _across_rows(injection: Injection, reduce: Callable[[Tensor, Tensor], Tensor]) -> None:
    def wrap(step: StepFunction, cache: SlotCache) -> StepFunction:
        def leaky(tokens: Tensor, positions: Tensor, slots: Tensor, span: int, every: bool) -> Tensor:
            return reduce(
                step(tokens, positions, slots, span, every), (slots != cache.spare_slot)[:, None, None]
            )

        return leaky

    injection.with_step(wrap)
    _after_padding(injection, lambda graph, rows: None)
