"""How a request's tokens are drawn, and where each drawn token stands in a distribution."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphparity.base.sizes import LARGEST_TOKEN_ID
from graphparity.errors import UsageError, unknown

Logits = NDArray[np.float64]
CUTS = ("temperature", "top_k", "top_p", "min_p")
REPETITION, FREQUENCY, PRESENCE = PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
BIAS, SEED = "logit_bias", "seed"
EXTRAS = (*PENALTIES, BIAS, SEED)  # a side need not have these

_EXAMPLE = '"temperature=0.8, top_p=0.9"'
_SETTING = re.compile(r"([A-Za-z_-]+)\s*[=:]\s*(\{[^{}]*\}|[^\s,;]+)[\s,;]*")
_MOST_BIAS, _MOST_PENALTY = 100, 2  # as in OpenAI's interface


@dataclass(frozen=True)
class Sampling:
    """The bias and penalties come first, then the temperature, then the cuts. Each default does nothing."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    # The penalties that count the prompt's tokens too. Engines differ in this, so the side says it.
    on_prompt: tuple[str, ...] = (REPETITION,)

    def __post_init__(self) -> None:
        additive = f"from -{_MOST_PENALTY} to {_MOST_PENALTY}"
        ranges = {
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_k": (0 <= self.top_k <= LARGEST_TOKEN_ID, f"a whole number from 0 to {LARGEST_TOKEN_ID}"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p < 1, "0 or more and below 1"),
            REPETITION: (
                0 < self.repetition_penalty <= _MOST_PENALTY,
                f"above 0 and at most {_MOST_PENALTY}",
            ),
            FREQUENCY: (abs(self.frequency_penalty) <= _MOST_PENALTY, additive),
            PRESENCE: (abs(self.presence_penalty) <= _MOST_PENALTY, additive),
            BIAS: (
                all(
                    0 <= token <= LARGEST_TOKEN_ID and abs(by) <= _MOST_BIAS for token, by in self.logit_bias
                ),
                f"token ids with numbers from -{_MOST_BIAS} to {_MOST_BIAS}",
            ),
            SEED: (0 <= (self.seed or 0) < 2**30, f"a whole number from 0 to {2**30 - 1}"),
        }
        for name, (holds, words) in ranges.items():
            if not holds:
                raise UsageError(f"sampling: {name} must be {words}, not {getattr(self, name)!s:.20}")

    @property
    def extras(self) -> dict[str, Any]:
        """Those that it uses, as engines take them."""
        used = (name for name in EXTRAS if getattr(self, name) != getattr(Sampling, name))
        return {name: dict(self.logit_bias) if name == BIAS else getattr(self, name) for name in used}

    @property
    def steers(self) -> bool:
        """Whether it changes the logits before the temperature."""
        return bool(self.extras.keys() - {SEED})

    @cached_property
    def cut(self) -> "Sampling":
        """What is left to do after the bias and the penalties. Greedy decoding is a top-k of 1."""
        return Sampling(*(getattr(self, name) for name in CUTS)) if self.temperature else Sampling(top_k=1)

    def steered(self, logits: Logits, prompt: Sequence[int], generated: Sequence[int]) -> Logits:
        """One step's logits, over the whole vocabulary, after the bias and the penalties."""

        def counts(penalty: str) -> NDArray[np.int64]:
            seen = [*prompt, *generated] if penalty in self.on_prompt else list(generated)
            return np.bincount(np.array(seen, np.int64), minlength=len(logits))

        logits, factor = logits.copy(), self.repetition_penalty
        for token, by in self.logit_bias:
            logits[token] += by
        logits = np.where(
            counts(REPETITION) > 0, np.where(logits > 0, logits / factor, logits * factor), logits
        )
        logits -= self.frequency_penalty * counts(FREQUENCY) + self.presence_penalty * (counts(PRESENCE) > 0)
        return logits

    def __str__(self) -> str:
        cuts = {name: getattr(self, name) for name in CUTS if getattr(self, name) != getattr(Sampling, name)}
        written = {name: x if name == BIAS else f"{x:.12g}" for name, x in (cuts | self.extras).items()}
        return ", ".join(f"{name}={value}" for name, value in written.items()) or "temperature=1"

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
        settings: dict[str, Any] = {}
        for spelt, value in pairs:
            if (name := spelt.lower().replace("-", "_")) not in (*CUTS, *EXTRAS):
                raise unknown("sampling setting", spelt, (*CUTS, *EXTRAS))
            if name in settings:
                raise UsageError(f"sampling gives {name} twice; keep one")
            read, noun = _KINDS.get(name, (float, "a number"))
            try:
                settings[name] = 0 if (name, value) == ("top_k", "-1") else read(value)
            except (ValueError, SyntaxError, TypeError, AttributeError, OverflowError):
                raise UsageError(f"sampling: {name} must be {noun}, not {value[:40]!r}") from None
        return Sampling(**settings)


def _read_bias(text: str) -> tuple[tuple[int, float], ...]:
    return tuple(sorted((int(token), float(by)) for token, by in ast.literal_eval(text).items()))


_KINDS: dict[str, tuple[Callable[[str], Any], str]] = {
    "top_k": (int, "a whole number"),
    SEED: (int, "a whole number"),
    BIAS: (_read_bias, "a table such as {13: -5, 198: 2.5}"),
}


@dataclass(frozen=True)
class Samplings:
    """The settings that a check's requests differ in. As text, they are joined by a bar."""

    each: tuple[Sampling, ...]

    def __post_init__(self) -> None:
        if not any(sampling.temperature or sampling.steers for sampling in self.each):
            raise UsageError(
                "sampling needs a temperature above 0 or a penalty; for greedy decoding, drop --sampling"
            )

    def __str__(self) -> str:
        return " | ".join(map(str, self.each))

    def to_data(self) -> str:
        return str(self)

    @staticmethod
    def from_data(data: Any) -> "Samplings":
        given = data if isinstance(data, list | tuple) else [data]
        pieces = (piece for each in given for piece in (each.split("|") if isinstance(each, str) else [each]))
        read = (piece if isinstance(piece, Sampling) else Sampling.from_data(piece) for piece in pieces)
        return Samplings(tuple(dict.fromkeys(read)))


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
        ("steered", bool),  # a bias or a penalty made another token the best
        ("noise", float),  # of the step's log-probabilities, after the temperature
    ]
)
Draws = NDArray[np.void]
