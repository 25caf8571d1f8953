"""Where a part is applied: what it may know of its surroundings, and where it leaves its evidence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from graphparity.mode import Part
from graphparity.trace import Path

TensorFunction = Callable[..., Any]


@dataclass
class Marks:
    """The path of the step that is running."""

    ran: set[str] = field(default_factory=set)
    excused: set[str] = field(default_factory=set)
    padded_to: int | None = None

    def path(self, rows: int) -> Path:
        return Path(tuple(sorted(self.ran)), tuple(sorted(self.excused)), rows, self.padded_to)


class Site:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The weights that the wrapped function reads; empty when it is not a model.
        self.weights: tuple[torch.Tensor, ...] = ()
        # For each kind of call to capture: its arguments for a single row that harms nothing.
        self.padding_rows: list[tuple[Any, ...]] = []
        # How earlier parts want the step wrapped: within what a capture records, and around its replay.
        self.inside_capture: list[Callable[[TensorFunction], TensorFunction]] = []
        self.outside_capture: list[Callable[[TensorFunction], TensorFunction]] = []
        self.may_fork = False  # running a step again in a copy of this process would change nothing outside
        self.sides = 1  # how many may be running at once, this one included
        self.marks = Marks()
        self.all_counts: dict[str, dict[str, Any]] = {}
        self.doubts: list[str] = []
        self.last_looks: list[Callable[[Site], None]] = []  # called before the trace is made
        self._always: set[str] = set()

    def mark(self, part: Part) -> None:
        """This part produced the running step."""
        self.marks.ran.add(str(part))

    def mark_always(self, part: Part) -> None:
        """This part is in every step from now on."""
        self._always.add(str(part))

    def excuse(self, part: Part) -> None:
        """By design, the running step is not this part's."""
        self.marks.excused.add(str(part))

    def counts(self, part: Part) -> dict[str, Any]:
        """What the part did, shown as its evidence. Values must be fit for JSON."""
        return self.all_counts.setdefault(part.name, {})

    def count(self, part: Part, name: str, amount: int = 1) -> None:
        counts = self.counts(part)
        counts[name] = counts.get(name, 0) + amount

    def doubt(self, reason: str) -> None:
        """The check cannot pass, for this reason."""
        if reason not in self.doubts:
            self.doubts.append(reason)

    @contextmanager
    def step(self) -> Iterator[Marks]:
        outer, self.marks = self.marks, Marks(ran=set(self._always))
        try:
            yield self.marks
        finally:
            self.marks = outer
