"""How a request's tokens are drawn, and where each drawn token stands in a distribution."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphparity.base.sizes import LARGEST_TOKEN_ID
from graphparity.errors import UsageError, unknown

_EXAMPLE = '"temperature=0.8, top_p=0.9"'
_SETTING = re.compile(r"([A-Za-z_-]+)\s*[=:]\s*([^\s,;]+)[\s,;]*")


@dataclass(frozen=True)
class Sampling:
    """The temperature comes first, and the cuts after it. Each default does nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        ranges = {
            "temperature": (
                0 < self.temperature < math.inf,
                "above 0 (for greedy decoding, drop --sampling)",
            ),
            "top_k": (0 <= self.top_k <= LARGEST_TOKEN_ID, f"a whole number from 0 to {LARGEST_TOKEN_ID}"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p < 1, "0 or more and below 1"),
        }
        for name, (holds, words) in ranges.items():
            if not holds:
                raise UsageError(f"sampling: {name} must be {words}, not {getattr(self, name)!s:.20}")

    def __str__(self) -> str:
        written = (name for name, value in asdict(self).items() if value != getattr(Sampling, name))
        return ", ".join(f"{name}={getattr(self, name):.12g}" for name in written) or "temperature=1"

    def to_data(self) -> str:
        return str(self)

    @staticmethod
    def from_data(data: Any) -> "Sampling":
        """From text such as "temperature=0.8, top_p=0.9", or from a table."""
        if isinstance(data, str) and data.strip() and not _SETTING.sub("", data).strip():
            pairs = _SETTING.findall(data)
        elif isinstance(data, dict):
            pairs = [(str(name), str(value)) for name, value in data.items()]
        else:
            raise UsageError(f"sampling is written like {_EXAMPLE}, not {str(data)[:80]!r}")
        kinds, settings = {name: type(value) for name, value in asdict(Sampling()).items()}, dict[str, Any]()
        for spelt, value in pairs:
            if (name := spelt.lower().replace("-", "_")) not in kinds:
                raise unknown("sampling setting", spelt, kinds)
            if name in settings:
                raise UsageError(f"sampling gives {name} twice; keep one")
            try:
                settings[name] = 0 if (name, value) == ("top_k", "-1") else kinds[name](value)
            except ValueError:
                noun = "a whole number" if name == "top_k" else "a number"
                raise UsageError(f"sampling: {name} must be {noun}, not {value[:40]!r}") from None
        return Sampling(**settings)


# One row for each drawn token. Probabilities are shares of the sure tokens: those that no rounding could cut.
DRAW = np.dtype(
    [
        ("placed", bool),  # it is one of at least two sure tokens, and the fields before `beyond` hold
        ("likelier", float),  # the probability of the sure tokens that are likelier
        ("tied", float),  # that of those exactly as likely, itself included
        ("earlier", float),  # that of those with a lower id
        ("own", float),
        ("first", float),  # that of the likeliest
        ("last", float),  # that of the least likely
        ("is_last", bool),
        ("score", float),  # its log-probability less the mean; a temperature moves this most
        ("score_variance", float),
        # With a draft model: two measures of how much it likes the token, each less its mean.
        ("by_draft", float, 2),
        ("by_draft_variance", float, 2),
        ("beyond", float),  # how far it lies past the last token that rounding could allow, in nats
        ("noise", float),  # of the step's log-probabilities, after the temperature
    ]
)
Draws = NDArray[np.void]
