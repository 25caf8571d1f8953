"""Prompt lookup: propose what followed the request's last few tokens where they first occurred."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphparity_modes.executor import Layout
from graphparity_modes.loop import Row
from graphparity_modes.models.host import ModelHost


@dataclass(frozen=True)
class NgramProposer:
    longest: int
    shortest: int = 1

    def begin(self, host: ModelHost, layout: Layout) -> None:
        """It loads nothing."""

    def admit(self, rows: Sequence[Row], span: int) -> None:
        """It keeps no state."""

    def propose(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[int]]:
        return [self.look_up(row.tokens, count) for row, count in zip(rows, most, strict=True)]

    def look_up(self, tokens: list[int], count: int) -> list[int]:
        text = np.array(tokens)
        for length in range(min(self.longest, len(text) - 1), self.shortest - 1, -1):
            matches = (sliding_window_view(text[:-1], length) == text[-length:]).all(axis=1)
            if matches.any():
                start = int(matches.argmax()) + length
                return tokens[start : start + count]
        return []
