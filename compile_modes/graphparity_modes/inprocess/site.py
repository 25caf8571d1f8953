"""Where a part is applied: what it may know of its surroundings, and where it leaves its evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphparity.base.workload import Workload
from graphparity.mode import Part
from graphparity.runner import RunSpec
from graphparity.trace import Path

if TYPE_CHECKING:  # a mode's declaration imports this module
    import torch

TensorFunction = Callable[..., Any]


@dataclass
class Marks:
    """Which parts produced the running step, which were excused from it, and its padded batch size."""

    ran: set[str] = field(default_factory=set)
    excused: set[str] = field(default_factory=set)
    padded_to: int | None = None
    phase: str = ""  # "prefill" or "decode"; a warm-up or a capture has none

    def path(self, rows: int) -> Path:
        return Path(tuple(sorted(self.ran)), tuple(sorted(self.excused)), rows, self.padded_to)


@dataclass
class EvidenceLog:
    """What the parts of one side have reported so far."""

    marks: Marks = field(default_factory=Marks)
    always: set[str] = field(default_factory=set)
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Each is entered around every step, to mark what it cannot mark from inside compiled code.
    watchers: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)
    closers: list[Callable[[], None]] = field(default_factory=list)  # each may still add a doubt at the end

    def close(self) -> None:
        for closer in self.closers:
            closer()


@dataclass(frozen=True)
class StepTensors:
    """The tensors that a step function uses besides its arguments."""

    module: torch.nn.Module | None = None  # holds what it only reads
    places: tuple[tuple[Any, Any], ...] = ()  # a container and a key for each tensor that it writes
    weights: tuple[torch.Tensor, ...] = ()  # those of the decoder, which every step must read
    padding_row: tuple[Any, ...] = ()  # a decode step's arguments for one row that harms nothing
    spans_vary: bool = False  # over the workload

    @property
    def state(self) -> list[torch.Tensor]:
        return [container[key] for container, key in self.places]

    @contextmanager
    def using(self, state: Sequence[torch.Tensor]) -> Iterator[None]:
        """Let the function write to these tensors in place of its own."""
        own = self.state
        self._put(state)
        try:
            yield
        finally:
            self._put(own)

    def _put(self, state: Sequence[torch.Tensor]) -> None:
        for (container, key), tensor in zip(self.places, state, strict=True):
            container[key] = tensor


@dataclass(frozen=True, eq=False)
class Site:
    device: torch.device
    spec: RunSpec | None = None  # None for an op
    tensors: StepTensors | None = None  # for step and capture parts: what a model's step reads and writes
    log: EvidenceLog = field(default_factory=EvidenceLog)
    workload: Workload | None = None  # None for an op

    @property
    def weights(self) -> tuple[torch.Tensor, ...]:
        return self.tensors.weights if self.tensors else ()

    def mark(self, part: Part) -> None:
        """Record that this part produced the running step."""
        self.log.marks.ran.add(str(part))

    def mark_always(self, part: Part) -> None:
        """Record that this part is in every later step."""
        self.log.always.add(str(part))

    def excuse(self, part: Part) -> None:
        """Record that this part skips the running step by design, as `graph` skips a prefill."""
        self.log.marks.excused.add(str(part))

    def counts(self, part: Part) -> dict[str, Any]:
        """What the part did, shown as its evidence. Values must be fit for JSON."""
        return self.log.counts.setdefault(part.name, {})

    def count(self, part: Part, name: str, amount: int = 1) -> None:
        counts = self.counts(part)
        counts[name] = counts.get(name, 0) + amount

    def doubt(self, reason: str) -> None:
        """Record a reason why the check cannot pass."""
        if reason not in self.log.doubts:
            self.log.doubts.append(reason)

    def note(self, remark: str) -> None:
        """Record something that a reader of the verdict should know."""
        if remark not in self.log.notes:
            self.log.notes.append(remark)

    @contextmanager
    def step(self, phase: str = "") -> Iterator[Marks]:
        outer, self.log.marks = self.log.marks, Marks(ran=set(self.log.always), phase=phase)
        try:
            with ExitStack() as watching:
                for watcher in self.log.watchers:
                    watching.enter_context(watcher())
                yield self.log.marks
        finally:
            self.log.marks = outer
