"""Inputs whose rows stand in other orders and other company, and sizes around the candidate's constants."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from graphparity.stats.constants import LEAN_SIZES, NARROWEST_INNER_SIZE, VALUE_SHAKE
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.explore.given import Derived, Given, lists_rows, with_listed_rows, with_values


def row_orders(rows: int) -> dict[str, list[int]]:
    every = list(range(rows))
    orders = {"the rows rolled by one": every[1:] + every[:1], "the rows reversed": every[::-1]}
    return orders if rows > 2 else dict(list(orders.items())[: max(0, rows - 1)])


def reordered(given: Given) -> Iterator[Derived]:
    names = [name for name, x in given.tensors.items() if x.dim() and len(x) == given.rows]
    for words, order in row_orders(given.rows).items():
        values = {name: given.tensors[name][order] for name in names if not given.is_patterned(name, 0)}
        if values:
            yield Derived(words, with_listed_rows(with_values(given.arguments, values), given.rows, order))


def other_company(given: Given) -> Iterator[Derived]:
    if (rows := given.rows) < 2 or not _is_only_leading(given, rows):
        return
    if can_resize(given, rows, 1):
        for row in (0, rows - 1):
            yield Derived(f"row {row} alone", selected(given, rows, [row]), (rows, 1))
    if can_resize(given, rows, rows + 1):
        yield Derived("row 0 in place of every row", selected(given, rows, [0] * rows))


def edge_sizes(given: Given) -> list[tuple[int, int]]:
    """Each size with one to try in its place. About its double comes first, which shows its cost."""
    # A constant that no size has passed yet is an edge that the user's input cannot have met.
    constants = sorted(given.constants, key=lambda constant: (constant in given.sizes, -constant))
    sizes = sorted((size for size in given.sizes if size > 1), reverse=True)
    pairs = [(size, constant + _granule(given, size)) for constant in constants for size in sizes]
    pairs.sort(key=lambda pair: pair[1] < pair[0])
    pairs[:0] = [(size, 2 * size + _granule(given, size)) for size in sizes]
    pairs += [
        (size, constant - below * _granule(given, size))
        for below in (0, 1)
        for constant in constants
        for size in sizes
    ]
    return [(size, new) for size, new in dict.fromkeys(pairs) if can_resize(given, size, new)]


def can_resize(given: Given, size: int, new: int) -> bool:
    """Every dimension of one size changes together, and only if nothing else in the input may hang on it."""
    is_leading, tensors = _is_only_leading(given, size), given.tensors
    if new == size or new % _granule(given, size) or (new < NARROWEST_INNER_SIZE and not is_leading):
        return False
    if len({x.untyped_storage() for x in tensors.values()}) < len(
        set(map(id, given.arguments.tensors().values()))
    ):
        return False  # views of one buffer
    top = [*given.arguments.args, *given.arguments.kwargs.values()]
    modules = [x for x in top if isinstance(x, torch.nn.Module)]
    if any(size in weight.shape for module in modules for weight in module.state_dict().values()):
        return False
    numbers = [x for name, x in given.arguments.items() if type(x) is int and not re.search(r"\.\w+\[", name)]
    if any(x >= size and x % size == 0 for x in numbers):  # it may be this size, or a count of elements
        return False
    if any(lists_rows(x, size) and isinstance(x[0], int) for x in top):
        return False
    for name, x in tensors.items():
        dimensions = [dimension for dimension, each in enumerate(x.shape) if each == size]
        if any(given.is_patterned(name, dimension) for dimension in dimensions):
            return False
        if name in given.integers and not _suits_integers(given, name, dimensions, size, new):
            return False
    return new > size or not given.integers or (is_leading and given.refuses_safely)


def _suits_integers(given: Given, name: str, dimensions: list[int], size: int, new: int) -> bool:
    x = given.tensors[name]
    if not dimensions:  # they may be lengths along the dimension that is cut, or add up to it
        return new > size and size not in (int(x.sum()), int(x.max()) * (x.dim() == 1 and not x.min()))
    if dimensions != [0] or given.is_packed(name):
        return False
    return new < size or not given.uses.writes_by_index


def _is_only_leading(given: Given, size: int) -> bool:
    return not any(size in x.shape[1:] for x in given.tensors.values())


def _granule(given: Given, size: int) -> int:
    """A dimension that the reference halves, as RoPE does, stays even."""
    return 2 if size % 2 == 0 and size // 2 in given.uses.sizes and not _is_only_leading(given, size) else 1


def leanest(given: Given, kept: int) -> Given:
    """The input with every other size as small as it may be, so that one size can grow far for little."""
    for size in sorted(given.sizes - {kept}, reverse=True):
        for new in LEAN_SIZES:
            if new < size and new not in given.sizes and can_resize(given, size, new):
                given = replace(given, arguments=resized(given, size, new).arguments)
                break
    return given


def elements_at(given: Given, size: int, new: int) -> int:
    return sum(x.numel() * new ** (n := x.shape.count(size)) // size**n for x in given.tensors.values())


def resized(given: Given, size: int, new: int) -> Derived:
    draws = torch.Generator().manual_seed(given.seed)
    order = [*range(min(size, new)), *torch.randint(size, (max(0, new - size),), generator=draws).tolist()]
    arguments = selected(given, size, order)
    if new > size:  # copies of rows would hide a read of the wrong one
        arguments = shaken(given, arguments, given.seed)
    return Derived(f"its size of {size} changed to {new}", arguments, (size, new))


def selected(given: Given, size: int, order: list[int], only_rows: bool = False) -> Arguments:
    def select(x: Tensor) -> Tensor:
        layout = sorted(range(x.dim()), key=lambda dimension: -(x.stride()[dimension] or 2**62))
        for dimension, each in enumerate(x.shape[:1] if only_rows else x.shape):
            x = x.index_select(dimension, torch.tensor(order, device=x.device)) if each == size else x
        return torch.empty_permuted(x.shape, layout, dtype=x.dtype, device=x.device).copy_(x)

    instead = {
        name: select(x).requires_grad_(given.arguments.tensors()[name].requires_grad)
        for name, x in given.tensors.items()
        if size in (x.shape[:1] if only_rows else x.shape)
    }
    return with_listed_rows(given.arguments.copy(instead=instead), size, order)


def shaken(given: Given, arguments: Arguments, seed: int) -> Arguments:
    """Other data of the same signs, and no larger."""
    draws, tensors = torch.Generator().manual_seed(seed), arguments.tensors()
    factors = {
        name: 1 - VALUE_SHAKE * torch.rand(tensors[name].shape, generator=draws) for name in given.free_floats
    }
    return with_values(
        arguments, {name: tensors[name].detach() * x.to(tensors[name]) for name, x in factors.items()}
    )
