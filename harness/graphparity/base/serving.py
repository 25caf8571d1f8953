"""A scheduler's settings, and the events that it can put behind a step."""

from dataclasses import dataclass
from enum import StrEnum

WHOLE = 2**20  # a budget that cuts nothing
UNCUT = 512  # a budget that cuts none of the prompts that `invariance` builds

# An engine's features. IDLE is the value of one that was on, and had nothing to do.
CHUNKED_PREFILL, PREFIX_CACHE = "chunked prefill", "prefix cache"
IDLE = "on, and never used"


@dataclass(frozen=True)
class Serving:
    block: int = 16  # tokens in a cache block
    budget: int = 48  # tokens in a step
    blocks: int | None = None  # in the pool; by default, few enough that a crowded batch is preempted
    prefix_cache: bool = True

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block)


class Event(StrEnum):
    """Each is named as coverage names it. The weightiest come first."""

    LATER_CHUNK = "a second chunk"
    DECODE_BEFORE_CHUNK = "a decode before a chunk"
    DECODE_BETWEEN_CHUNKS = "a decode between chunks"
    DECODE_AFTER_CHUNK = "a decode after a chunk"
    HIT = "a prefix hit"
    PREEMPTED_IN_DECODE = "a preemption mid-decode"
    PREEMPTED_IN_PREFILL = "a preemption mid-chunk"
    OUT_OF_ORDER = "blocks out of order"
    NEW_BLOCK = "a decode into a new block"
    EVICTION = "an evicted block reused"
    LAST_CHUNK_OF_ONE = "a last chunk of 1 token"
    LAST_CHUNK_OF_DRAFT = "a last chunk of the draft length plus 1"
    HIT_WHOLE = "a hit of the whole prompt"
    HIT_GENERATED = "a hit on generated tokens"
    HIT_IN_USE = "a hit on a running request's blocks"
    HIT_PAST_WINDOW = "a hit past a window"
    UNDER_BLOCK = "a chunk edge just under a block"
    AT_BLOCK = "a chunk edge at a block"
    OVER_BLOCK = "a chunk edge just over a block"
    UNDER_WINDOW = "a chunk edge just under a window"
    AT_WINDOW = "a chunk edge at a window"
    OVER_WINDOW = "a chunk edge just over a window"
    LATE_ARRIVAL = "an arrival while others run"
    COINCIDING = "an arrival as several rows enter new blocks"
    INSIDE_IMAGE = "a chunk edge inside an image"
    ADAPTER_LOADED = "an adapter loaded while others run"


# By a chunk edge's distance from the boundary.
BLOCK_EDGES = {-1: Event.UNDER_BLOCK, 0: Event.AT_BLOCK, 1: Event.OVER_BLOCK}
WINDOW_EDGES = {-1: Event.UNDER_WINDOW, 0: Event.AT_WINDOW, 1: Event.OVER_WINDOW}
MIXED = (Event.DECODE_BEFORE_CHUNK, Event.DECODE_BETWEEN_CHUNKS, Event.DECODE_AFTER_CHUNK)
# These need a cache that is made of blocks.
PAGED = (
    *(event for event in Event if event.name.startswith("HIT")),
    *BLOCK_EDGES.values(),
    Event.OUT_OF_ORDER,
    Event.NEW_BLOCK,
    Event.COINCIDING,
    Event.EVICTION,
)
