"""What a server's counters and answers prove of how it scheduled one batch. Each figure is a lower bound."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphparity.base.completions import Completion
from graphparity.base.serving import Event
from graphparity.base.trace import Path
from graphparity_modes.engines.driving import Ask


@dataclass(frozen=True)
class Answer:
    completion: Completion
    cached: int = 0  # prompt tokens that a prefix hit supplied
    passes: int | None = None  # that it took part in, if fewer than its tokens
    preempted: bool = False
    late: bool = False  # it was sent while another was running


def witnessed(
    asks: Sequence[Ask], answers: Sequence[Answer], moved: Counter[str], budget: int | None, tick: int
) -> list[Completion]:
    """`moved` is what the server counted meanwhile: passes, prefills, accepted, cached and preempted."""
    needed = sum(each.passes or len(each.completion.tokens) for each in answers) - moved["accepted"]
    # A counter may lag one pass behind the last answer.
    rows = min(len(asks), -(-needed // (moved["passes"] + 1))) if moved["passes"] else 1
    steps = Path(rows=rows if rows > 1 or len(asks) == 1 else None, tick=tick, decode_only=True)
    uncached = [len(ask.prompt) - answer.cached for ask, answer in zip(asks, answers, strict=True)]
    unplaced = moved["cached"] if not any(answer.cached for answer in answers) else 0
    completions = []
    for place, answer in enumerate(answers):
        longest = place == uncached.index(max(uncached))
        happened = {
            Event.HIT: answer.cached or (longest and unplaced),
            Event.LATER_CHUNK: (budget and uncached[place] - unplaced > budget)
            or (longest and moved["prefills"] > len(asks) + moved["preempted"]),
            Event.LATE_ARRIVAL: answer.late,
        }
        story = f"a batch of {len(asks)} requests" + f", after a prefix hit of {answer.cached} tokens" * bool(
            answer.cached
        )
        own = replace(
            steps,
            hit=answer.cached or unplaced * (len(asks) == 1),
            story=story if len(asks) > 1 or answer.cached else "",
        )
        paths = [replace(own, decode_only=False, events=tuple(str(e) for e, did in happened.items() if did))]
        paths += [own] * (len(answer.completion.tokens) - 1)
        if answer.preempted:
            paths[-1] = replace(paths[-1], events=(*paths[-1].events, str(Event.PREEMPTED_IN_DECODE)))
        completions.append(replace(answer.completion, paths=paths))
    return completions
