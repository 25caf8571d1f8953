"""The kinds of finding in an op check, and how each is worded."""

import numpy as np

from graphparity.ops.outcome import Array
from graphparity.result import Finding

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
    "capture": "unsafe in a graph",
    "opcheck": "torch.library.opcheck fails",
    "gpu compile": "does not compile for a GPU",
}


def whole(kind: str, tensor: str | None, message: str) -> Finding:
    """About a tensor as a whole, or with no tensor, about the call."""
    return Finding(kind, message, tensor=tensor, place=f"{tensor}: {KINDS[kind]}" if tensor else KINDS[kind])


def at_element(
    kind: str, tensor: str, count: int, what: str, position: int, sides: dict[str, Array]
) -> Finding:
    """`count` elements are wrong, and the one at the flat `position` is shown from both `sides`."""
    (first, expected), (second, actual) = sides.items()
    index = tuple(map(int, np.unravel_index(position, expected.shape)))
    ours, theirs = str(expected[index]), str(actual[index])
    where = f"at {list(index)} " if index else ""
    message = f"{count} of {expected.size} elements {what}; {where}{first} has {ours}, {second} {theirs}"
    place = f"{tensor}: {KINDS[kind]}"
    return Finding(
        kind, message, tensor=tensor, index=index, place=place, count=count, expected=ours, actual=theirs
    )
