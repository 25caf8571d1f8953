"""A model, its cache and its wrapped step function, sized for one workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from graphparity.base.serving import Serving
from graphparity.base.workload import Workload
from graphparity.errors import CouldNotRun
from graphparity.mode import Mode, Part, Stage, Traits
from graphparity.stats.noise import fixed_tolerance
from graphparity.trace import Path
from graphparity.workers.serve import heartbeat
from graphparity.workloads.shapes import scores_in_step_parts
from graphparity_modes.inprocess.cache import EXACT_SPAN, is_sparse
from graphparity_modes.inprocess.inputs import SlotInputs
from graphparity_modes.inprocess.routes import RouteReader
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.site import Site, StepTensors, TensorFunction
from graphparity_modes.inprocess.step import prepare_step, step_inputs
from graphparity_modes.models.experts import choosers, key_budget
from graphparity_modes.models.layers import own_decoder, text_config

Wrap = Callable[[TensorFunction], TensorFunction]

_BLOCK = 64  # spans are whole blocks, so that few shapes occur
_WIDE = 32  # a batch of more rows gets slots that no other batch uses


@dataclass(frozen=True)
class Layout:
    """Which slot each request gets, and how many positions each batch and slot needs."""

    slots: tuple[tuple[int, ...], ...]  # by batch, then row
    spans: tuple[int, ...]  # by batch
    capacities: tuple[int, ...]  # by slot
    most_tokens: int = 0  # in one prefill
    serving: Serving | None = None  # for a paged cache

    @staticmethod
    def of(workload: Workload, context: int) -> "Layout":
        sizes = [len(batch.rows) for batch in workload.batches]
        count, usual = max(sizes), max((size for size in sizes if size <= _WIDE), default=1)
        # Stray writes land in the first slot and the last, so both are among those in constant use.
        order = [*range(usual - 1), count - 1, *range(usual - 1, count - 1)]
        slots, spans, capacities = [], [], [0] * count
        held: dict[int, int] = {}
        for number, (size, batch) in enumerate(zip(sizes, workload.batches, strict=True)):
            # Rotated, so that a row's number is not its slot's, and each request inherits a used slot.
            ring = order[:usual] if size <= usual else order
            turns = [request.inputs.conversation for request in batch.rows.values()]
            kept = [held.pop(turn, None) for turn in turns]  # a later turn goes on in its conversation's slot
            rotated = (ring[(number + row) % len(ring)] for row in range(len(ring)))
            free = (slot for slot in rotated if slot not in kept)
            slots.append(tuple(next(free) if slot is None else slot for slot in kept))
            held = {turn: slot for turn, slot in zip(turns, slots[-1], strict=True) if turn}
            needs = [request.positions + 1 for request in batch.rows.values()]
            spans.append(min(_whole_blocks(max(needs)), context))
            for slot, need in zip(slots[-1], needs, strict=True):
                capacities[slot] = max(capacities[slot], _whole_blocks(need) if size <= usual else need)
        return Layout(
            tuple(slots), tuple(spans), tuple(capacities), max(b.prefill_tokens for b in workload.batches)
        )


def _whole_blocks(positions: int) -> int:
    return -(-positions // _BLOCK) * _BLOCK


@dataclass(frozen=True)
class Spans:
    """How many columns a mode's step is shown: exactly its rows', its batch's blocks, or the most of any."""

    mode: Mode
    longest: int

    @cached_property
    def _traits(self) -> Traits:
        return self.mode.traits

    def prefill(self, batch_span: int) -> int:
        if self._traits.costly_shapes:
            return self.longest
        return batch_span if self.mode.at(Stage.STEP) else EXACT_SPAN

    def decode(self, batch_span: int, rows: int) -> int:
        captured = self.mode.at(Stage.CAPTURE) and rows <= max(self._traits.buckets, default=rows)
        return self.longest if captured else self.prefill(batch_span)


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
        self._ragged = getattr(own_decoder(model), "ragged", True)
        self._captures = mode.at(Stage.CAPTURE)
        self._spans = Spans(mode, max(layout.spans))
        self.span = self._spans.longest  # the running batch's
        self.requests: dict[int, int] = {}  # the running batch's, by slot
        most_rows = max((len(layout.capacities), *mode.traits.buckets))
        # Only a measured tolerance has an oracle to follow them, and it must follow every choice or none.
        blocks = choosers(model) if site.spec and not fixed_tolerance(site.spec.case) else []
        blocks = [] if is_sparse(text_config(model)) and not any(map(key_budget, blocks)) else blocks
        longest = max(each.positions for each in site.workload.requests) if site.workload else 0
        self.routes = RouteReader(blocks, max(layout.most_tokens, most_rows * decode_width), longest)
        step, self.cache = prepare_step(model, layout.capacities, site.device, layout.serving)
        self.routes.begin()
        self.inputs = SlotInputs(model, self.cache, site.workload)
        decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
        weights = tuple(decoder.parameters()) or tuple(model.parameters())
        padding = step_inputs([Feed([0], 0, self.cache.spare_slot)], site.device, decode_width)
        padding_row = (*padding, self._spans.longest, decode_width > 1)
        places = (*self.cache.places, *self.routes.places)
        site = replace(
            site, tensors=StepTensors(model, places, weights, padding_row, len(set(layout.spans)) > 1)
        )
        self._unwrapped_step = outside_capture(inside_capture(step))
        for part in mode.at(Stage.STEP):
            step = part.apply(step, site)
        step = inside_capture(step)
        self.prefill_step = self._whole_step = outside_capture(step)
        for part in self._captures:
            step = part.apply(step, site)
        self.decode_step = outside_capture(step)
        self.cache.clear()  # drop whatever warm-up and capture wrote

    def prefill(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """Logits for each row's last token: [B, vocabulary]."""
        logits, path = self._run(self.prefill_step, feeds, self._spans.prefill(self.span), self._captures)
        return logits[:, 0], path

    def chunks(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """A scheduler's step that is wider than a decode. Its logits are as `decode` gives them."""
        span = self._spans.prefill(self.span)
        logits, path = self._run(self.prefill_step, feeds, span, self._captures, self._width > 1)
        return logits[:, -self._width :], path

    def score(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """A prefill's logits at every position, left-padded like the tokens: [B, T, vocabulary]."""
        mode, step, span = self._spans.mode, self._whole_step, self._spans.prefill(self.span)
        skipped = [*self._captures, *mode.at(Stage.LOOP)]
        if not (self.site.spec and scores_in_step_parts(self.site.spec.case)):
            skipped, step, span = [*skipped, *mode.at(Stage.STEP)], self._unwrapped_step, EXACT_SPAN
        return self._run(step, feeds, span, skipped, every_position=True)

    def decode(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        """Logits for each new token, left-padded like the tokens: [B, decode width, vocabulary]."""
        span = self._spans.decode(self.span, len(feeds))
        return self._run(self.decode_step, feeds, span, (), self._width > 1, decode_width=self._width)

    def _run(
        self,
        step: TensorFunction,
        feeds: Sequence[Feed],
        span: int,
        excused: Sequence[Part],
        every_position: bool = False,
        decode_width: int = 0,
    ) -> tuple[Tensor, Path]:
        heartbeat()
        if not self._ragged and len({(feed.start, len(feed.tokens)) for feed in feeds}) > 1:
            raise CouldNotRun(
                "the decoder is not ragged, and the rows of a batch moved apart; use --batch-size 1"
            )
        inputs = step_inputs(feeds, self.site.device, decode_width)
        self.routes.clear()
        with self.site.step("decode" if decode_width else "prefill") as marks:
            for part in excused:
                self.site.excuse(part)
            logits = step(*inputs, span, every_position)
        self.routes.keep(feeds, inputs[0].shape[1], marks.padded_to, span)
        return logits, marks.path(len(feeds))
