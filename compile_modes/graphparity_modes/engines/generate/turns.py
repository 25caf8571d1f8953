"""Keeps each conversation's cache between calls of `generate`, and resets one that has ended for the next."""

from collections import Counter
from typing import Any

from graphparity.base.workload import Request, Workload
from graphparity_modes.inprocess.row import Row


class KeptCaches:
    def __init__(self, workload: Workload) -> None:
        turns = [request for request in workload.requests if request.inputs.conversation]
        self.longest = max((request.positions + 1 for request in turns), default=0)
        self._turns_left = Counter(request.inputs.conversation for request in turns)
        self._kept: dict[int, tuple[Row, Any]] = {}
        self._ended: list[Any] = []

    def take(self, request: Request) -> tuple[Any, int]:
        """A cache to pass in, or None, and how many of the prompt's positions it holds."""
        if not (conversation := request.inputs.conversation):
            return None, 0
        before, cache = self._kept.pop(conversation, (None, None))
        if before and (positions := before.leaves_for(request)):
            return cache, positions
        if not self._ended:
            return None, 0
        (cache := self._ended.pop()).reset()
        return cache, 0

    def keep(self, row: Row, cache: Any) -> None:
        conversation = row.request.inputs.conversation
        if conversation and hasattr(cache, "reset"):
            self._turns_left[conversation] -= 1
            if self._turns_left[conversation]:
                self._kept[conversation] = row, cache
            else:
                self._ended.append(cache)
