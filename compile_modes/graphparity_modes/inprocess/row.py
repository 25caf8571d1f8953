"""A running request, and the tokens that it hands to a step. Imports no torch, for the engines."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphparity.base.workload import Request
from graphparity.trace import Step


@dataclass(frozen=True)
class Feed:
    """New tokens for one row."""

    tokens: Sequence[int]
    start: int  # the first one's position
    slot: int


@dataclass
class Row:
    """A request while it runs."""

    number: int
    request: Request
    slot: int
    generated: list[int] = field(default_factory=list)  # what follows the prompt: emitted, or forced
    steps: list[Step] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return self.request.ends_with(self.generated)

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.generated]

    def feed(self, *proposed: int) -> Feed:
        """The newest token, which is not in the cache yet, and any proposed after it."""
        return Feed(
            [self.generated[-1], *proposed], len(self.request.prompt) + len(self.generated) - 1, self.slot
        )
