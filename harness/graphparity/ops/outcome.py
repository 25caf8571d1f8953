"""Everything that can be observed of one call, as numpy: the trace of an op check."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphparity.ops.tolerance import Format

Array = NDArray[Any]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Value:
    """One output, or one input after the call."""

    kind: str  # a tensor's dtype, or the type of anything else
    shape: tuple[int, ...] = ()
    data: Array | None = None  # a complex number's two parts are one more dimension
    text: str = ""  # stands for a value that is not an array
    format: Format | None = None  # floats have one
    is_input: bool = False
    opaque: bool = False  # nothing but its type could be seen

    def __str__(self) -> str:
        return self.text or f"{self.kind}{list(self.shape)}"

    def differs_from(self, other: "Value") -> Mask:
        """Element by element, exactly, with NaN equal to NaN. A value of another form differs as a whole."""
        if (self.kind, self.shape, self.text) != (other.kind, other.shape, other.text):
            return np.array(True)
        if self.data is None or other.data is None:
            return np.array(False)
        return np.asarray((self.data != other.data) & ((self.data == self.data) | (other.data == other.data)))


@dataclass(frozen=True, eq=False)
class Outcome:
    values: dict[str, Value] = field(default_factory=dict)  # by name: "output[0]", "cache", "meta.lengths"
    aliases: frozenset[tuple[str, str]] = frozenset()  # pairs of names that share memory
    error: str | None = None  # what the call raised

    def differences(self, other: "Outcome") -> dict[str, Mask]:
        """Where two calls did not give exactly the same."""
        masks = {
            name: value.differs_from(other.values[name]) if name in other.values else np.array(True)
            for name, value in self.values.items()
        }
        masks |= {name: np.array(True) for name in other.values if name not in self.values}
        return {name: mask for name, mask in masks.items() if mask.any()}
