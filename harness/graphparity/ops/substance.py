"""Whether a call gave anything to compare. Two sides that agree on nothing at all have not passed."""

import numpy as np

from graphparity.base.errors import CouldNotRun
from graphparity.ops.outcome import GRADIENT, Outcome, Value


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
