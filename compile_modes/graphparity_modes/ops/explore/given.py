"""The user's input, and what it shows of the op's contract. What looks deliberate in it is kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphparity.stats.constants import FEWEST_FOR_AN_ORDER, SYMMETRY_ROUNDING, TOTAL_ROUNDING
from graphparity_modes.machine.storage import is_strided
from graphparity_modes.ops.arguments import Arguments, leaves
from graphparity_modes.ops.explore.reading import Uses
from graphparity_modes.ops.side import load


@dataclass(frozen=True, eq=False)
class Derived:
    words: str  # how it was made
    arguments: Arguments
    resized: tuple[int, int] | None = None  # a size, and the one that took its place
    seeks_branch: bool = False  # it counts only if it runs a new line of the candidate
    only_if_gross: bool = False  # right algorithms may lose digits on it


@dataclass(frozen=True, eq=False)
class Given:
    arguments: Arguments
    uses: Uses  # the reference's
    accepts: Callable[[Arguments], bool]  # whether the reference does
    fixed: frozenset[str] = frozenset()  # tensors that the user keeps as they are
    seed: int = 0
    constants: list[int] = field(default_factory=list)  # of the candidate's code
    # On an accelerator, an index that is out of range ends the process's use of it, so none is risked.
    refuses_safely: bool = True

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x.detach() for name, x in self.arguments.tensors().items()}

    @cached_property
    def integers(self) -> dict[str, Tensor]:
        """Those that may be indices or lengths. One byte holds quantized data."""
        return {
            name: x
            for name, x in self.tensors.items()
            if x.dtype in (torch.int16, torch.int32, torch.int64) and x.numel()
        }

    @cached_property
    def sizes(self) -> set[int]:
        return {size for x in self.tensors.values() for size in x.shape}

    @cached_property
    def rows(self) -> int:
        return next((len(x) for x in self.tensors.values() if x.dim()), 0)

    def is_patterned(self, name: str, dimension: int) -> bool:
        """Whether other values along this dimension would break an order, a copy, a total or a mask."""
        key = name, dimension
        if key not in self._patterns:
            self._patterns[key] = name in self.fixed or _has_pattern(self.tensors[name], dimension)
        return self._patterns[key]

    @cached_property
    def _patterns(self) -> dict[tuple[str, int], bool]:
        return {}

    @cached_property
    def free_floats(self) -> list[str]:
        """The tensors whose values are just data."""
        return [
            name
            for name, x in self.tensors.items()
            if x.is_floating_point()
            and x.itemsize > 1
            and name not in self.fixed
            and not torch.equal(x, x.round())
            and not any(self.is_patterned(name, dimension) for dimension in range(x.dim()))
        ]

    @cached_property
    def signed_floats(self) -> dict[str, Tensor]:
        """Those of them that may be scaled or negated. One with no negative value may have to be positive."""
        return {name: x for name in self.free_floats if ((x := self.tensors[name]) < 0).any()}

    def is_packed(self, name: str) -> bool:
        """Whether these integers divide up a dimension, or list all of one."""
        x = self.tensors[name]
        is_permutation = x.numel() > 2 and torch.equal(
            x.flatten().sort().values, torch.arange(x.numel()).to(x)
        )
        return is_permutation or (x.dim() == 1 and int(x.sum()) in self.sizes)


def can_be_derived_from(arguments: Arguments) -> bool:
    tensors = arguments.tensors().values()
    return bool(tensors) and all(is_strided(x) and not x.is_conj() and not x.is_neg() for x in tensors)


def with_values(arguments: Arguments, values: Mapping[str, Tensor]) -> Arguments:
    """A copy with the same shapes, strides and aliasing."""
    copy = arguments.copy()
    for name, target in copy.tensors().items():
        if name in values:
            load(target.detach(), values[name])
    return copy


def with_listed_rows(arguments: Arguments, size: int, order: list[int]) -> Arguments:
    """Lists that hold one object for each row follow the rows."""

    def follow(value: Any) -> Any:
        return [value[row] for row in order] if lists_rows(value, size) else value

    kwargs = {name: follow(value) for name, value in arguments.kwargs.items()}
    return replace(arguments, args=tuple(map(follow, arguments.args)), kwargs=kwargs)


def lists_rows(value: Any, size: int) -> bool:
    is_listed = isinstance(value, list) and len(value) == size
    return is_listed and not any(isinstance(leaf, Tensor) for _, leaf in leaves(value, ""))


def _has_pattern(tensor: Tensor, dimension: int) -> bool:
    size = tensor.shape[dimension]
    if not tensor.numel() or size < 2:
        return False
    try:
        x = tensor.movedim(dimension, -1).real.float().nan_to_num()
    except RuntimeError:  # a packed dtype, which has no arithmetic
        return True
    if tensor.dim() > 1 and dimension >= tensor.dim() - 2 and tensor.shape[-1] == tensor.shape[-2]:
        square = x.movedim(-1, dimension)
        corners = square[..., 0, -1].flatten()[0], square[..., -1, 0].flatten()[0]
        halves = (square - corners[0]).triu(1), (square - corners[1]).tril(-1)
        if (size > 2 and not all(half.any() for half in halves)) or torch.allclose(
            square, square.mT, rtol=SYMMETRY_ROUNDING
        ):
            return True
    if not (steps := x.diff()).any():
        return False
    is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
    if is_sorted and (x.numel() >= FEWEST_FOR_AN_ORDER or not x[..., 0].any()):
        return True
    if size % 2 == 0 and any(
        torch.equal(a.abs(), b.abs()) for a, b in (x.chunk(2, -1), (x[..., ::2], x[..., 1::2]))
    ):
        return True
    totals = (x.sum(-1), x.exp().sum(-1), x.square().sum(-1))
    return any(bool(((total - 1).abs() < TOTAL_ROUNDING).all()) for total in totals)
