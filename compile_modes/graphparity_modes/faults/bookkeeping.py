"""Faults in what the host remembers about requests, slots and tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import Tensor

from graphparity_modes.faults.library import Injection, around, fault, lose_values
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.row import Feed

_SHORTEST_CACHED_PREFIX = 8
_OLD_TOKENS_KEPT = 4


@fault("prefill taken for decode")
def prefill_as_decode(injection: Injection) -> None:
    """A prefill as wide as a decode step is taken for one, and sees what its slot held before."""
    used: set[int] = set()
    widths: set[int] = set()

    def prefill(executor: Executor, feeds: Sequence[Feed]) -> Sequence[Feed]:
        slots = {feed.slot for feed in feeds}
        if injection.fire(slots <= used and max(len(feed.tokens) for feed in feeds) in widths):
            feeds = [replace(feed, start=_OLD_TOKENS_KEPT) for feed in feeds]
        used.update(slots)
        return feeds

    injection.with_feeds("prefill", prefill)
    injection.with_feeds("decode", lambda _, feeds: widths.add(max(len(feed.tokens) for feed in feeds)))


@fault("state left by an earlier call")
def prefix_hit_too_long(injection: Injection) -> None:
    """A prefix cache serves one token more than two prompts share."""
    seen: list[Sequence[int]] = []

    def overreach(feed: Feed) -> Feed:
        for earlier in seen:
            pairs = zip(earlier, feed.tokens, strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            if injection.fire(_SHORTEST_CACHED_PREFIX <= shared < min(len(earlier), len(feed.tokens))):
                return replace(feed, tokens=[*earlier[: shared + 1], *feed.tokens[shared + 1 :]])
        return feed

    def prefill(executor: Executor, feeds: Sequence[Feed]) -> Sequence[Feed]:
        served = [overreach(feed) for feed in feeds]
        seen.extend(feed.tokens for feed in feeds)
        return served

    injection.with_feeds("prefill", prefill)


@fault("state left by an earlier call")
def repeat_hits_evicted_cache(injection: Injection) -> None:
    """A prompt that was seen before counts as cached, though its last entry has been evicted."""
    seen: set[tuple[int, ...]] = set()

    def change(executor: Executor) -> None:
        def prefill(original: Any, feeds: Sequence[Feed]) -> Any:
            output = original(feeds)
            for feed in feeds:
                if (length := len(feed.tokens)) >= _SHORTEST_CACHED_PREFIX and tuple(feed.tokens) in seen:
                    injection.fire(lose_values(executor.cache, feed.slot, range(length - 1, length)))
            seen.update(tuple(feed.tokens) for feed in feeds)
            return output

        around(executor, "prefill", prefill)

    injection.with_executor(change)


@fault("rows remapped when one ends")
def slots_not_compacted(injection: Injection) -> None:
    """When a row ends, later rows move up, and their slots do not move with them."""
    slots: list[int] = []

    def prefill(executor: Executor, feeds: Sequence[Feed]) -> None:
        slots[:] = [feed.slot for feed in feeds]

    def decode(executor: Executor, feeds: Sequence[Feed]) -> Sequence[Feed]:
        moved = [replace(feed, slot=slot) for feed, slot in zip(feeds, slots, strict=False)] or list(feeds)
        injection.fire(moved != list(feeds))
        return moved

    injection.with_feeds("prefill", prefill)
    injection.with_feeds("decode", decode)


@fault("wrong token emitted")
def runner_up_emitted(injection: Injection) -> None:
    """In a batch of three, the last row emits its second-best token; the log-probabilities are right."""

    def sample(original: Any, logits: Tensor) -> Any:
        tokens = original(logits)
        if injection.fire(len(tokens) == 3):
            tokens[-1] = int(logits[-1].topk(2).indices[1])
        return tokens

    around(readout, "sample", sample)
