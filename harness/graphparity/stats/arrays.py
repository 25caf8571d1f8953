"""The few calls in which numpy and torch differ, so that logits can be reduced on their device."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = Any  # an array or a tensor


def namespace(values: Values) -> Any:
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def like(given: Any, values: Values) -> Values:
    """Of the same kind as `values`, and on their device."""
    array = np.array(given)
    return array if isinstance(values, np.ndarray) else namespace(values).from_numpy(array).to(values.device)


def on_host(values: Values) -> NDArray[Any]:
    return values if isinstance(values, np.ndarray) else np.asarray(values.cpu())


def best_first(values: Values, count: int) -> Values:
    """The `count` largest of each row, or all that it has."""
    if isinstance(values, np.ndarray):
        return np.sort(values, axis=1)[:, ::-1][:, :count]
    return values.topk(min(count, values.shape[1])).values


def picked(values: Values, columns: Values) -> Values:
    """One of each row. A column past the end holds minus infinity."""
    rows, width = like(range(len(values)), values), values.shape[1]
    return namespace(values).where(columns < width, values[rows, columns.clip(max=width - 1)], -np.inf)
