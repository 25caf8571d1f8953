"""The one formula for a limit: (a + b/√n) times the noise, or times its floor."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphparity.trace import Floats


@dataclass(frozen=True)
class Multiple:
    """How many times the noise an error may be. A mean of few samples scatters, and so gets more room."""

    steady: float
    scatter: float = 0.0

    def over(self, samples: Any) -> Any:
        return self.steady + self.scatter / np.sqrt(samples)


def rms(values: Floats) -> float:
    """It scales first, since squares overflow above 1e154, and an infinite noise would forgive anything."""
    largest = float(np.abs(values).max(initial=0))
    return largest * float(np.sqrt(np.square(values / largest).mean())) if 0 < largest < math.inf else largest


def gap(left: Floats, right: Floats) -> Floats:
    """left - right, where two equal infinities agree and a NaN agrees with nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.where(left == right, 0.0, left - right)
    return np.where(np.isnan(difference), np.inf, difference)


def most_events(mean: float, risk: float) -> int:
    """A count of independent events exceeds this with a chance of at most `risk`, by Chernoff's bound."""
    counts = itertools.count(math.ceil(mean) + 1)
    return next(n for n in counts if n * (1 + math.log(mean / n)) - mean < math.log(risk)) - 1
