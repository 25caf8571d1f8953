"""Says what a scheduler's step does to each request. It imports no torch, since engines' workers use it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphparity.base.serving import BLOCK_EDGES, WINDOW_EDGES, Event
from graphparity.base.words import plural
from graphparity_modes.serve.scheduler import Seat

_ORDINALS = ("first", "second", "third")


@dataclass(frozen=True)
class Narrator:
    """Ask it before the call. `plan` holds each row's tokens, in the order of the rows."""

    block: int
    windows: Sequence[int]
    decode_width: int

    def events(self, seat: Seat, plan: dict[Seat, int]) -> Iterator[Event]:
        start = seat.computed
        if seat.decoding:
            row, chunks = list(plan).index(seat), self._chunk_rows(plan)
            if chunks:
                between = Event.DECODE_BETWEEN_CHUNKS if row < chunks[-1] else Event.DECODE_AFTER_CHUNK
                yield Event.DECODE_BEFORE_CHUNK if row < chunks[0] else between
            if start % self.block == 0:
                yield Event.NEW_BLOCK
                entering = sum(each.decoding and each.computed % self.block == 0 for each in plan)
                if entering > 1 and any(not (each.chunks or each.preempted) for each in plan):
                    yield Event.COINCIDING
        elif seat.chunks:
            yield Event.LATER_CHUNK
            if any(image.start < start < image.end for image in seat.row.request.inputs.images):
                yield Event.INSIDE_IMAGE
            yield from (event for by, event in BLOCK_EDGES.items() if (start - by) % self.block == 0)
            yield from (event for by, event in WINDOW_EDGES.items() if start - by in self.windows)
        elif any(seat.hit > window for window in self.windows):
            yield Event.HIT_PAST_WINDOW
        if start and not seat.decoding and start + plan[seat] == len(seat.row.tokens):
            if plan[seat] == 1:
                yield Event.LAST_CHUNK_OF_ONE
            elif plan[seat] == self.decode_width:
                yield Event.LAST_CHUNK_OF_DRAFT

    def story(self, seat: Seat, plan: dict[Seat, int]) -> str:
        chunks, words = seat.chunks + (not seat.decoding), []
        if seat.decoding:
            words += [f"prefilled in {chunks} chunks"] * (chunks > 1)
        elif chunks > 1:
            which = f"{_ORDINALS[chunks - 1]} chunk" if chunks <= len(_ORDINALS) else f"chunk {chunks}"
            words.append(f"{which}, of {plural(plan[seat], 'token')}")
        after = ["a preemption"] * seat.preempted + [f"a prefix hit of {seat.hit} tokens"] * bool(seat.hit)
        words += [f"after {' and '.join(after)}"] * bool(after)
        decodes, mixed = sum(each.decoding for each in plan), self._chunk_rows(plan)
        rows = f"{plural(decodes, 'decode')} and {plural(len(plan) - decodes, 'chunk')}"
        step = f"row {list(plan).index(seat)} of a step of {rows if decodes and mixed else len(plan)}"
        return ", ".join([*words, step])

    def _chunk_rows(self, plan: dict[Seat, int]) -> list[int]:
        """A chunk that is no wider than a decode makes no mixed step."""
        return [row for row, count in enumerate(plan.values()) if count > self.decode_width]
