"""Reads an outside scheduler's events from where each request's tokens started and ended in its passes."""

from collections.abc import Mapping

from graphparity.base.serving import Event
from graphparity.trace import Path
from graphparity_modes.serve.narrator import Narrator
from graphparity_modes.serve.scheduler import Seat


def follow_pass(narrator: Narrator, spans: Mapping[Seat, range], tick: int) -> dict[Seat, Path]:
    """Move each seat over its positions. Returns the path of each that had reached its last known token."""
    plan = {seat: len(span) for seat, span in spans.items()}
    for seat, span in spans.items():
        _catch_up(seat, span.start)
    stories = {seat: narrator.story(seat, plan) for seat in plan}
    for seat in plan:
        seat.events += narrator.events(seat, plan)
    paths, decode_only = {}, all(seat.decoding for seat in plan)
    for seat, span in spans.items():
        seat.computed, seat.chunks = span.stop, seat.chunks + (not seat.decoding)
        if span.stop >= len(seat.row.tokens):
            events, seat.events, seat.decoding = tuple(map(str, seat.events)), [], True
            paths[seat] = Path(
                rows=len(plan),
                events=events,
                story=stories[seat],
                tick=tick,
                hit=seat.hit,
                decode_only=decode_only,
            )
    return paths


def preempt(seat: Seat) -> None:
    seat.events.append(Event.PREEMPTED_IN_DECODE if seat.decoding else Event.PREEMPTED_IN_PREFILL)
    seat.preempted, seat.decoding, seat.chunks = True, False, 0


def _catch_up(seat: Seat, start: int) -> None:
    goes_on = start >= len(seat.row.tokens) - 1 if seat.decoding else start == seat.computed
    if seat.chunks and not goes_on:
        preempt(seat)
    if not seat.chunks:
        seat.events += [Event.HIT] * (start > 0) + [Event.HIT_GENERATED] * (
            start > len(seat.row.request.prompt)
        )
        seat.hit = start
    seat.computed = start
