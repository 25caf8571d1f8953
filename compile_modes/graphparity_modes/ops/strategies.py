"""Hypothesis strategies for an op's inputs. Use one `sizes()` or `dtypes()` in two places to share it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies
from hypothesis.strategies import SearchStrategy

from graphparity.errors import UsageError, unknown

LAYOUTS = ("contiguous", "offset", "padded", "transposed", "strided")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BLOCKS = 8  # the first multiples of a block that are aimed at, besides the last
_SPECIAL_SHARE = 0.05  # of the elements, for each special value and each bound


def sizes(low: int, high: int, *, block: int | None = None) -> SearchStrategy[int]:
    """A dimension from `low` to `high`, often at either end or within one of a multiple of `block`."""
    if not all(type(number) is int for number in (low, high, block or 1)) or not 0 <= low <= high:
        raise UsageError(f"sizes takes whole numbers with 0 <= low <= high, not {low!r} and {high!r}")
    if block is not None and block < 1:
        raise UsageError(f"block must be 1 or more, not {block}")

    multiples = range(low // block * block, high + 2, block) if block else range(0)
    near = {size + step for size in (*multiples[:_BLOCKS], *multiples[-1:]) for step in (-1, 0, 1)}
    edges = sorted(size for size in {low, high, *near} if low <= size <= high)
    extra = (high - low) // max(len(edges), _BLOCKS)

    # One number in the order of the sizes, so that it shrinks to the smallest; an edge has a wider share.
    def size_at(place: int) -> int:
        for edge in edges:
            if place <= edge + extra:
                return min(place, edge)
            place -= extra
        return high

    return strategies.shared(strategies.integers(low, high + extra * len(edges)).map(size_at))


def dtypes(*choices: torch.dtype) -> SearchStrategy[torch.dtype]:
    """A strategy for one of these dtypes; by default, float32, float16 or bfloat16."""
    for choice in choices:
        _require_dtype(choice)
    return strategies.shared(strategies.sampled_from(choices or _FLOATS))


def tensors(
    *shape: int | SearchStrategy[int],
    dtype: torch.dtype | SearchStrategy[torch.dtype] = torch.float32,
    low: Any = None,
    high: Any = None,
    layouts: Sequence[str] = LAYOUTS,
    special: Sequence[float] = (),
) -> SearchStrategy[torch.Tensor]:
    """Values from `low` to `high`, both included. With neither, floats are normal and integers are any.

    The bounds may be strategies too. `special` values, such as NaN, are scattered among the others.
    """
    layouts = [layouts] if isinstance(layouts, str) else layouts
    for layout in layouts or [""]:
        if layout not in LAYOUTS:
            raise unknown("layout", layout, LAYOUTS)
    for size in shape:
        if not isinstance(size, SearchStrategy) and not (type(size) is int and size >= 0):
            raise UsageError(
                f"a dimension is a whole number or sizes(...), not {size!r}; write tensors(rows, 8)"
            )
    if (low is None) != (high is None):
        raise UsageError("give both low and high, or neither")
    if not isinstance(dtype, SearchStrategy):
        _require_dtype(dtype)
    return strategies.builds(
        _tensor,
        strategies.tuples(*map(_strategy, shape)),
        *map(_strategy, (dtype, low, high, tuple(special))),
        strategies.sampled_from(list(layouts)),
        strategies.integers(0, 2**16),
    )


def _strategy(value: Any) -> SearchStrategy[Any]:
    return value if isinstance(value, SearchStrategy) else strategies.just(value)


def _require_dtype(dtype: Any) -> None:
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"a dtype is written like torch.float16, not {dtype!r}")


def _tensor(
    shape: tuple[int, ...], dtype: torch.dtype, low: Any, high: Any, special: Any, layout: str, seed: int
) -> torch.Tensor:
    random = np.random.default_rng(seed)
    is_float = dtype.is_floating_point or dtype.is_complex
    if low is None and not is_float:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if low is not None and not -math.inf < low <= high < math.inf:
        raise UsageError(f"low and high must be finite and in order, not {low} and {high}")
    values: Any
    if low is None:
        values = random.standard_normal(shape)
    elif is_float:
        values = random.uniform(low, high, shape)
    else:
        values = random.integers(low, high, shape, np.uint64 if high >= 2**63 else np.int64, endpoint=True)
    values = np.array(values + 1j * random.standard_normal(shape) if dtype.is_complex else values)
    for value in (*special, *(() if low is None or dtype is torch.bool else (low, high))):
        values[random.random(shape) < _SPECIAL_SHARE] = value
    return _laid_out(torch.from_numpy(values).to(dtype), layout)


def _laid_out(values: torch.Tensor, layout: str) -> torch.Tensor:
    shape = values.shape
    if layout == "offset":  # so it is not aligned either
        view = values.new_zeros(values.numel() + 1)[1:].view(shape)
    elif layout == "padded" and values.dim() > 1:
        view = values.new_zeros(*shape[:-1], shape[-1] + 3)[..., : shape[-1]]
    elif layout == "transposed" and values.dim() > 1:
        view = values.new_zeros(*shape[:-2], shape[-1], shape[-2]).transpose(-1, -2)
    elif layout == "strided" and values.dim():
        view = values.new_zeros(*shape[:-1], 2 * shape[-1])[..., ::2]
    else:
        return values
    return view.copy_(values)
