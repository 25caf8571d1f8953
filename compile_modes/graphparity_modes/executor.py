"""A model, its cache and its wrapped step function, sized for one workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphparity.mode import Mode, Stage
from graphparity.trace import Path
from graphparity.workers.serve import heartbeat
from graphparity.workloads.workload import Workload
from graphparity_modes.cache import SlotCache
from graphparity_modes.holdings import Holdings
from graphparity_modes.site import Site, TensorFunction
from graphparity_modes.step import prepare_step, step_inputs

_BLOCK = 64  # spans are whole blocks, so that few shapes occur


@dataclass(frozen=True)
class Feed:
    """New tokens for one row."""

    tokens: Sequence[int]
    start: int  # the first one's position
    slot: int


@dataclass(frozen=True)
class Layout:
    """Which slot each request gets, and how many positions each batch and slot needs."""

    slots: tuple[tuple[int, ...], ...]  # by batch, then row
    spans: tuple[int, ...]  # by batch
    capacities: tuple[int, ...]  # by slot

    @staticmethod
    def of(workload: Workload, context: int) -> "Layout":
        count = max(len(batch.requests) for batch in workload.batches)
        slots, spans, capacities = [], [], [0] * count
        for number, batch in enumerate(workload.batches):
            # Rotated, so that a row's number is not its slot's, and each request inherits a used slot.
            slots.append(tuple((number + row) % count for row in range(len(batch.requests))))
            needs = [(request.positions // _BLOCK + 1) * _BLOCK for request in batch.requests]
            spans.append(min(max(needs), context))
            for slot, need in zip(slots[-1], needs, strict=True):
                capacities[slot] = max(capacities[slot], need)
        return Layout(tuple(slots), tuple(spans), tuple(capacities))


class Executor:
    def __init__(self, model: Any, mode: Mode, site: Site, layout: Layout, decode_width: int = 1) -> None:
        self.site, self.layout, self._width = site, layout, decode_width
        self._captures = mode.at(Stage.CAPTURE)
        self._longest = max(layout.spans)
        self._prefill_is_static = mode.traits.costly_shapes
        self._decode_is_static = self._prefill_is_static or bool(self._captures)
        self.span = self._longest  # the running batch's
        step, self.cache = prepare_step(model, layout.capacities, site.device)
        decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
        site.weights = tuple(decoder.parameters()) or tuple(model.parameters())
        padding = step_inputs([[0]], [0], [self.cache.spare_slot], decode_width, site.device)
        site.padding_rows = [(*padding, self._longest, decode_width > 1)]
        Holdings(model, _state_places(self.cache)).declare(step)
        for part in mode.at(Stage.STEP):
            step = part.apply(step, site)
        step = _wrapped(step, site.inside_capture)
        self.prefill_step = _wrapped(step, site.outside_capture)
        for part in self._captures:
            step = part.apply(step, site)
        self.decode_step = _wrapped(step, site.outside_capture)
        self.cache.clear()  # of whatever warm-up and capture wrote

    def prefill(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """Logits for each row's last token: [B, vocabulary]."""
        span = self._longest if self._prefill_is_static else self.span
        with self.site.step() as marks:
            for part in self._captures:
                self.site.excuse(part)
            logits = self.prefill_step(
                *self._inputs(feeds, max(len(feed.tokens) for feed in feeds)), span, False
            )
        return logits[:, 0], marks.path(len(feeds))

    def decode(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """Logits for each new token, left-padded like the tokens: [B, decode width, vocabulary]."""
        span = self._longest if self._decode_is_static else self.span
        with self.site.step() as marks:
            logits = self.decode_step(*self._inputs(feeds, self._width), span, self._width > 1)
        return logits, marks.path(len(feeds))

    def _inputs(self, feeds: Sequence[Feed], width: int) -> tuple[Tensor, Tensor, Tensor]:
        heartbeat()
        tokens, starts, slots = zip(*((feed.tokens, feed.start, feed.slot) for feed in feeds), strict=True)
        return step_inputs(tokens, starts, slots, width, self.site.device)


def _wrapped(
    step: TensorFunction, wraps: Sequence[Callable[[TensorFunction], TensorFunction]]
) -> TensorFunction:
    for wrap in wraps:
        step = wrap(step)
    return step


def _state_places(cache: SlotCache) -> tuple[tuple[Any, Any], ...]:
    kept = [
        (stores, at) for stores in (cache.keys, cache.values) for at, s in enumerate(stores) if s is not None
    ]
    return (*kept, *((states, name) for states in cache.states for name in states))
