"""One call of the model, in which a loop's decode rows and the scheduler's chunks stand side by side."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphparity.base.trace import Path
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.row import Feed


class SharedCall:
    """Stands in for the executor, so that a loop decodes as ever."""

    def __init__(
        self,
        executor: Executor,
        slots: Sequence[int],
        chunks: Sequence[Feed],
        decode_width: int,
        scored: bool,
    ) -> None:
        self._executor, self._slots, self._chunks = executor, slots, chunks
        self.decode_only = not scored and all(len(feed.tokens) <= decode_width for feed in chunks)
        # A short chunk goes through the decode graph, as in a server.
        self._run = executor.decode if self.decode_only else executor.score if scored else executor.chunks
        self.of_chunks: dict[int, tuple[Tensor, Path]] = {}  # by slot: logits that end at its last token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def decode(self, feeds: Sequence[Feed]) -> tuple[Tensor, Path]:
        if self.of_chunks:  # a loop may decode more than once
            return self._executor.decode(feeds)
        rows = sorted([*feeds, *self._chunks], key=lambda feed: self._slots.index(feed.slot))
        logits, path = self._run(rows)
        places = {feed.slot: row for row, feed in enumerate(rows)}
        self.of_chunks = {feed.slot: (logits[places[feed.slot]], path) for feed in self._chunks}
        return logits[[places[feed.slot] for feed in feeds]], path
