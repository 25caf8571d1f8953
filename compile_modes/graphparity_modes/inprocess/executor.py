"""A model, its cache and its wrapped step function, sized for one workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from graphparity.base.mode import Mode
from graphparity.base.part import Stage
from graphparity.base.trace import Path
from graphparity.base.workload import Workload
from graphparity.workers.serve import heartbeat
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.site import Site, StepTensors, TensorFunction
from graphparity_modes.inprocess.step import Feed, prepare_step, step_inputs

Wrap = Callable[[TensorFunction], TensorFunction]

_BLOCK = 64  # spans are whole blocks, so that few shapes occur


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
    def __init__(
        self,
        model: Any,
        mode: Mode,
        site: Site,
        layout: Layout,
        decode_width: int = 1,
        inside_capture: Wrap = lambda step: step,
        outside_capture: Wrap = lambda step: step,
    ) -> None:
        """`inside_capture` wraps the step that a capture records; `outside_capture` wraps its replay."""
        self.site, self.layout, self._width = site, layout, decode_width
        self._captures = mode.at(Stage.CAPTURE)
        self._longest = max(layout.spans)
        self._prefill_is_static = mode.traits.costly_shapes
        self._decode_is_static = self._prefill_is_static or bool(self._captures)
        self.span = self._longest  # the running batch's
        step, self.cache = prepare_step(model, layout.capacities, site.device)
        decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
        weights = tuple(decoder.parameters()) or tuple(model.parameters())
        padding = step_inputs([Feed([0], 0, self.cache.spare_slot)], site.device, decode_width)
        padding_row = (*padding, self._longest, decode_width > 1)
        site = replace(site, tensors=StepTensors(model, _state_places(self.cache), weights, padding_row))
        for part in mode.at(Stage.STEP):
            step = part.apply(step, site)
        step = inside_capture(step)
        self.prefill_step = outside_capture(step)
        for part in self._captures:
            step = part.apply(step, site)
        self.decode_step = outside_capture(step)
        self.cache.clear()  # drop whatever warm-up and capture wrote

    def prefill(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """Logits for each row's last token: [B, vocabulary]."""
        heartbeat()
        span = self._longest if self._prefill_is_static else self.span
        with self.site.step() as marks:
            for part in self._captures:
                self.site.excuse(part)
            logits = self.prefill_step(*step_inputs(feeds, self.site.device), span, False)
        return logits[:, 0], marks.path(len(feeds))

    def decode(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """Logits for each new token, left-padded like the tokens: [B, decode width, vocabulary]."""
        heartbeat()
        span = self._longest if self._decode_is_static else self.span
        with self.site.step() as marks:
            logits = self.decode_step(
                *step_inputs(feeds, self.site.device, self._width), span, self._width > 1
            )
        return logits, marks.path(len(feeds))


def _state_places(cache: SlotCache) -> tuple[tuple[Any, Any], ...]:
    kept = [
        (stores, at) for stores in (cache.keys, cache.values) for at, s in enumerate(stores) if s is not None
    ]
    return (*kept, *((states, name) for states in cache.states for name in states))
