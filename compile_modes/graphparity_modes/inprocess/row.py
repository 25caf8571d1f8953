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
    kept: int = 0  # positions that its conversation's last turn left in the cache

    @property
    def ended(self) -> bool:
        return self.request.ends_with(self.generated)

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.generated]

    def leaves_for(self, request: Request) -> int:
        """How many positions of its cache a later turn of its conversation can go on from."""
        own, fed = self.request.inputs, tuple(self.tokens[:-1])
        is_next = own.conversation and request.inputs == own and request.prompt[:-1][: len(fed)] == fed
        return len(fed) if is_next else 0

    def feed(self, *proposed: int) -> Feed:
        """The newest token, which is not in the cache yet, and any proposed after it."""
        return Feed(
            [self.generated[-1], *proposed], len(self.request.prompt) + len(self.generated) - 1, self.slot
        )
