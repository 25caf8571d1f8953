from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphparity.errors import UsageError
from graphparity_modes.parts.speculative import Speculative

if TYPE_CHECKING:
    from graphparity_modes.loop import PlainLoop
    from graphparity_modes.site import Site


@dataclass(frozen=True)
class Ngram(Speculative):
    """Speculative decoding that proposes what followed the same tokens earlier in the request."""

    name = "ngram"
    example = "ngram(k=5, lookup=3)"

    k: int = 5
    lookup: int = 3  # the longest run of tokens to look for
    lookup_min: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.lookup_min <= self.lookup:
            raise UsageError(
                f"ngram needs 1 <= lookup_min <= lookup, and they are {self.lookup_min} and {self.lookup}"
            )

    def __str__(self) -> str:
        least = f", lookup_min={self.lookup_min}" if self.lookup_min > 1 else ""
        return f"{self.name}(k={self.k}, lookup={self.lookup}{least})"

    def apply(self, subject: "PlainLoop", site: "Site") -> "PlainLoop":
        from graphparity_modes.speculation.loop import SpeculativeLoop
        from graphparity_modes.speculation.ngram import NgramProposer

        return SpeculativeLoop(subject, self, NgramProposer(self.lookup, self.lookup_min), site)
