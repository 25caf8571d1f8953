"""Rollouts of one prompt often begin alike. The same token after the same context rounds the same way."""

import numpy as np

from graphparity.base.trace import Bools, Ints

_SLOT_BITS = 20


class Repeats:
    """A table of fixed size, which remembers about the last million tokens."""

    def __init__(self) -> None:
        self._seen = np.full(1 << _SLOT_BITS, 1, np.uint64)

    def first_seen(self, tokens: Ints) -> Bools:
        """Which of these tokens no earlier rollout had after the same context."""
        by_position = np.random.PCG64(0).random_raw(len(tokens))
        prefixes = np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * by_position, dtype=np.uint64)
        slots = prefixes >> np.uint64(64 - _SLOT_BITS)
        new: Bools = self._seen[slots] != prefixes
        self._seen[slots] = prefixes
        return new
