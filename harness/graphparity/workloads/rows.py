"""The outline of a batch: its rows' lengths and kinds, with no text yet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    length: int
    steps: int
    shared: int = 0  # every row with such an opening begins with the same tokens
    period: int = 0  # the prompt repeats after this many tokens
    stops: bool = False  # it has stop ids, and so may end at any step
    last_id: int | None = None  # the prompt ends with this token
    scored: int = 0  # this many of the prompt's positions are requests, and it decodes nothing
    arrives: int = 0


@dataclass(frozen=True)
class Shape:
    rows: tuple[Row, ...]
    reload_weights: bool = False
    crowded: bool = False
