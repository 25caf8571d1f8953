"""Faults in what a captured or compiled graph holds on to, and in the rows that pad its batch."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from graphparity.mode import Stage
from graphparity_modes.faults.library import Injection, around, fault, is_linear, lose_values
from graphparity_modes.graph.buckets import BucketedGraphs, Captured
from graphparity_modes.graph.part import Graph
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.step import StepFunction

_SLOTS = 2  # the place of `slots` among a step's arguments

_LENGTH_AT_CAPTURE = 200
_STEPS_BEFORE_GROWTH = 100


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


@fault("host value frozen at capture", needs=Stage.CAPTURE)
def frozen_length(injection: Injection) -> None:
    """The longest sequence length is a Python number, so replays keep the one from capture."""
    host = SimpleNamespace(longest=_LENGTH_AT_CAPTURE)

    def wrap(step: StepFunction, cache: SlotCache) -> StepFunction:
        return lambda tokens, positions, *rest: step(tokens, positions.clamp(max=host.longest), *rest)

    injection.with_step(wrap)
    injection.with_executor(lambda executor: setattr(host, "longest", max(executor.layout.spans)))
    injection.fire_on(lambda feeds: max(feed.start for feed in feeds) > _LENGTH_AT_CAPTURE, "decode")


@fault("buffer re-created or grown", needs=Stage.CAPTURE)
def buffer_moves(injection: Injection) -> None:
    """A cache buffer is re-created for the largest batch yet, and the graphs keep the old one."""
    sizes: list[int] = []
    old: list[Tensor] = []  # kept alive, since a GPU's graphs would otherwise write to reallocated memory

    def grow(executor: Executor, feeds: Sequence[Feed]) -> None:
        keys = executor.cache.keys
        layer = next((layer for layer, store in enumerate(keys) if store is not None), None)
        if layer is not None and injection.fire(sizes and len(feeds) > max(sizes)):
            old.append(keys[layer])
            keys[layer] = keys[layer].clone()
        sizes.append(len(feeds))

    injection.with_feeds("prefill", grow)


@fault("buffer re-created or grown")
def growth_loses_block(injection: Injection) -> None:
    """A table grows after 100 decoded tokens, and the newest block is not copied over."""
    prompt_ends = injection.track_prompt_ends()

    def decode(executor: Executor, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            if feed.start - prompt_ends[feed.slot] >= _STEPS_BEFORE_GROWTH:
                injection.fire(lose_values(executor.cache, feed.slot, range(feed.start - 16, feed.start)))

    injection.with_feeds("decode", decode)


@fault("weights move after capture", needs=Stage.CAPTURE)
def weights_move(injection: Injection) -> None:
    """Reloading moves a weight, and the graphs go on reading its old memory."""
    norm = injection.pick(0.5, lambda module: getattr(getattr(module, "weight", None), "ndim", 0) == 1)

    def reload(original: Any, *args: Any, **kwargs: Any) -> Any:
        loaded, old = original(*args, **kwargs), norm.weight.data
        norm.weight.data = old.clone()
        old.zero_()
        injection.fire()
        return loaded

    if norm is not None:
        around(injection.model, "load_state_dict", reload)


@fault("output overwritten by a replay", needs=Stage.CAPTURE)
def output_overwritten(injection: Injection) -> None:
    """A batch above the largest bucket is replayed in pieces, whose outputs are kept without a copy."""

    replayed: list[Captured] = []  # the graph that ran last

    def read(original: Any, graphs: BucketedGraphs, graph: Captured, rows: int) -> Any:
        replayed[:] = [graph]
        return original(graphs, graph, rows)

    def in_pieces(graphs: BucketedGraphs, limit: int, *arguments: Any) -> Any:
        if not injection.fire(len(arguments[0]) > limit):
            return graphs(*arguments)
        first, *others = (
            tuple(x[start : start + limit] if isinstance(x, Tensor) else x for x in arguments)
            for start in range(0, len(arguments[0]), limit)
        )
        graphs(*first)
        (largest,) = replayed
        for piece in others:
            graphs.fill(largest, piece, len(piece[0]))
            largest.replay()
        return torch.cat([largest.output[: len(piece[0])] for piece in (first, *others)])

    around(BucketedGraphs, "read", read)
    around(
        Graph, "apply", lambda apply, part, *rest: partial(in_pieces, apply(part, *rest), part.buckets[-1])
    )


@fault("graph key too coarse")
def key_ignores_split(injection: Injection) -> None:
    """A prefill with the last one's shape reuses its positions, though its rows have other lengths."""
    _reuse_last_input(injection, place=1, same=())


@fault("graph key too coarse")
def key_ignores_content(injection: Injection) -> None:
    """A prefill with the last one's shape and lengths reuses its tokens."""
    _reuse_last_input(injection, place=0, same=(1,))


@fault("compile cache key incomplete", needs=Stage.STEP)
def stale_compiled_constant(injection: Injection) -> None:
    """Compiled code comes from a cache that was filled when one scale had another value."""

    def stale(module: Any, inputs: Any, output: Tensor) -> Tensor:
        return output * 1.02 if torch.compiler.is_compiling() else output

    if injection.fire(linear := injection.pick(0.5, is_linear)):
        linear.register_forward_hook(stale)


def _reuse_last_input(injection: Injection, place: int, same: tuple[int, ...]) -> None:
    last: list[Any] = []

    def prefill(original: Any, *arguments: Any) -> Any:
        used = list(arguments)
        hit = last and last[0].shape == used[0].shape and all(torch.equal(last[i], used[i]) for i in same)
        if injection.fire(hit and not torch.equal(last[place], used[place])):
            used[place] = last[place]
        last[:] = arguments
        return original(*used)

    injection.with_executor(lambda executor: around(executor, "prefill_step", prefill))
