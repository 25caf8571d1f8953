"""All that can be observed of one call, as numpy, and how a difference in it is worded."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphparity.base.judgement import Finding
from graphparity.errors import CouldNotRun
from graphparity.ops.tolerance import Format

Array = NDArray[Any]
Mask = NDArray[np.bool_]
GRADIENT = "gradient of "  # and an input's name
KINDS = {
    "value": "wrong values",
    "mutation": "input left wrong after the call",
    "precision": "lost precision",
    "non-finite": "NaN or infinity on one side",
    "dtype": "wrong dtype",
    "shape": "wrong shape",
    "structure": "wrong structure",
    "aliasing": "wrong aliasing",
    "exception": "an exception on one side",
    "out-of-bounds write": "write out of bounds",
    "out-of-bounds read": "read out of bounds",
    "unwritten": "uninitialised memory",
    "nondeterministic": "not deterministic",
    "stale": "an input's new values are ignored",
    "gradient": "no gradient",
    "distribution": "wrong distribution",
    "dependence": "draws that depend on each other wrongly",
    "batch mates": "a row's result depends on other rows",
    "capture": "unsafe in a graph",
    "opcheck": "torch.library.opcheck fails",
    "gpu compile": "does not compile for a GPU",
}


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
        """A mask of exact differences; NaN equals NaN. Another dtype or shape differs as a whole."""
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
        """Masks, by name, of where two calls did not give exactly the same values."""
        masks = {
            name: value.differs_from(other.values[name]) if name in other.values else np.array(True)
            for name, value in self.values.items()
        }
        masks |= {name: np.array(True) for name in other.values if name not in self.values}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def holding_gradients(self) -> set[str]:
        """The inputs and outputs whose memory a backward returned a gradient in."""
        pairs = (pair for pair in self.aliases if any(name.startswith(GRADIENT) for name in pair))
        return {name for pair in pairs for name in pair if not name.startswith(GRADIENT)}


def whole(kind: str, tensor: str | None, message: str) -> Finding:
    """A finding about a whole tensor, or about the call if `tensor` is None."""
    return Finding(kind, message, tensor=tensor, place=f"{tensor}: {KINDS[kind]}" if tensor else KINDS[kind])


def at_element(
    kind: str, tensor: str, count: int, what: str, position: int, sides: dict[str, Array]
) -> Finding:
    """A finding that `count` elements are wrong, showing both `sides` at the flat `position`."""
    (first, expected), (second, actual) = sides.items()
    index = tuple(map(int, np.unravel_index(position, expected.shape)))
    ours, theirs = str(expected[index]), str(actual[index])
    where = f"at {list(index)} " if index else ""
    message = f"{count} of {expected.size} elements {what}; {where}{first} has {ours}, {second} {theirs}"
    place = f"{tensor}: {KINDS[kind]}"
    return Finding(
        kind, message, tensor=tensor, index=index, place=place, count=count, expected=ours, actual=theirs
    )


class NothingCompared(CouldNotRun):
    """These inputs show nothing of the op, though others may."""


def require_substance(outcome: Outcome, changed: set[str]) -> list[str]:
    """Notes on the results that say nothing; raises if all do. `changed` names the written inputs."""
    results = {
        name: value
        for name, value in outcome.values.items()
        if (name in changed or not value.is_input) and value.text not in ("None", "()", "{}")
    }
    results = {name: value for name, value in results.items() if name.startswith(GRADIENT)} or results
    if not results:
        raise NothingCompared(
            "neither side returned anything or changed an input, so nothing was compared; return the result"
        )
    unseen = ", ".join(f"{name} is {value}" for name, value in results.items() if value.opaque)
    if all(value.opaque for value in results.values()):
        raise CouldNotRun(f"{unseen}, which cannot be looked into; return its tensors or numbers")
    arrays = {name: value for name, value in results.items() if value.data is not None}
    filled = {name: value for name, value in arrays.items() if value.data is not None and value.data.size}
    if arrays and not filled:
        raise NothingCompared(
            f"{', '.join(arrays)} has no elements, so nothing was compared; use inputs that give some"
        )
    floats = [name for name, value in filled.items() if value.format]
    void = [name for name in floats if _is_all_nan(filled[name])]
    if void and void == floats:
        raise NothingCompared(
            f"{', '.join(void)} is all NaN on both sides, so nothing was compared; "
            "use inputs on which the op is defined"
        )
    return [
        *([f"only its type was compared: {unseen}"] if unseen else []),
        *(f"{name} is all NaN on both sides" for name in void),
    ]


def _is_all_nan(value: Value) -> bool:
    return value.data is not None and bool(np.isnan(value.data).all())
