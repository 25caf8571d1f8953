"""The errors along which a candidate is fitted. The oracle makes each once, to see what it does."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class LikelyError:
    size: float  # of the error that the oracle makes; a fit counts in these
    # A fit this small is never a finding: a right kernel may round such a constant to bfloat16.
    excused: float
    whole: str = ""  # what an error that is either there or not does; the others have a size


TEMPERATURE = "logits' scale"

LIKELY_ERRORS = {
    "attention scale": LikelyError(0.01, excused=0.006),
    "RoPE base": LikelyError(0.05, excused=0.02),
    "activation slope": LikelyError(0.01, excused=0.006),
    "rounded rotary frequencies": LikelyError(
        1.0, 0.4, "the rotary frequencies were rounded to half precision"
    ),
    TEMPERATURE: LikelyError(0.01, excused=0.006),
}


def made(names: Container[str]) -> list[str]:
    """Those of these errors whose effects are stored, in the order in which they are."""
    return [name for name in LIKELY_ERRORS if name in names and name != TEMPERATURE]
