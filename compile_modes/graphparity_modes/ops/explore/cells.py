"""Inputs of the same shapes: junk where the reference does not look, and integers at their edges."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle, islice

import torch
from torch import Tensor

from graphparity.stats.constants import MOST_BOUNDS_TRIED, MOST_SETS_OF_LENGTHS
from graphparity_modes.machine.storage import tensors_in
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.explore.given import Derived, Given, with_values
from graphparity_modes.ops.guards import FIRST
from graphparity_modes.ops.observe import named_leaves
from graphparity_modes.ops.side import CPU


def junk(given: Given, baseline: OpBaseline, is_right: Callable[[Arguments], bool]) -> Iterator[Derived]:
    for name, unread in _without_slope(given, baseline).items():
        x = given.tensors[name]
        huge = torch.finfo(x.dtype).max / 2

        def filled(value: float, name: str = name, x: Tensor = x, unread: Tensor = unread) -> Arguments:
            return with_values(given.arguments, {name: x.masked_fill(unread, value)})

        # A slope of zero is only a hint: a ReLU has one too.
        if not all(
            _changes_nothing(baseline, filled(value), name, unread) for value in (math.nan, huge, -huge)
        ):
            continue
        # If the candidate needs the values that stand there, they are copies of others, and no junk.
        if x[unread].any() and not is_right(filled(0.0)):
            continue
        for value, words in ((math.nan, "NaN"), (huge, f"{huge:.2g}")):
            yield Derived(
                f"{words} in the {int(unread.sum())} cells of {name} that the reference ignores",
                filled(value),
            )


def _without_slope(given: Given, baseline: OpBaseline) -> dict[str, Tensor]:
    """For each input of which the reference uses a part: the cells on which no result has a slope."""
    names = [
        name
        for name, x in given.tensors.items()
        if x.is_floating_point() and x.itemsize > 1 and x.numel() > 1 and name not in given.fixed
    ]
    draws = torch.Generator().manual_seed(given.seed)
    try:
        with torch.enable_grad(), torch.random.fork_rng([]):
            leaves = {name: given.tensors[name].clone().requires_grad_() for name in names}
            placed = given.arguments.copy(instead={name: x.clone() for name, x in leaves.items()})
            before = {name: x.grad_fn for name, x in placed.tensors().items()}
            outputs, _ = named_leaves(placed.call(baseline.side.function), placed)
            # What an input that is written in place holds afterwards is a result, but for its own old cells.
            written = [x for name, x in placed.tensors().items() if x.grad_fn is not before[name]]
            returned = [x for x in tensors_in(list(outputs.values())) if x.grad_fn]
            results = returned or written
            weights = [torch.rand(x.shape, generator=draws, device=CPU).add(0.5).to(x) for x in results]
            slopes = torch.autograd.grad(results, list(leaves.values()), weights, allow_unused=True)
    except Exception:  # a reference need not be differentiable
        return {}
    masks = {
        name: slope.to_dense() == 0 for name, slope in zip(names, slopes, strict=True) if slope is not None
    }
    return {name: mask for name, mask in masks.items() if mask.any() and not mask.all()}


def _changes_nothing(baseline: OpBaseline, arguments: Arguments, name: str, cells: Tensor) -> bool:
    outcome = baseline.side.run(arguments, FIRST, baseline.options.seed).outcome
    changed = baseline.run.outcome.differences(outcome)
    return changed.keys() <= {name} and not any(
        (mask & ~cells.cpu().numpy()).any() for mask in changed.values()
    )


def integer_edges(given: Given) -> Iterator[Derived]:
    for name, x in given.integers.items():
        if name in given.fixed or given.is_packed(name) or not (x >= 0).any():
            continue
        if any(given.is_patterned(name, dimension) for dimension in range(x.dim())):
            continue
        if bound := _bound(given, name):
            edits = list(_first_and_last(x, bound))
        else:
            edits = list(_lengths(given, x)) if x.dim() <= 1 and (x > 0).all() else []
        for words, values in edits:
            if not torch.equal(values, x) and _keeps_relations(given, name, values):
                yield Derived(f"{words} in {name}", with_values(given.arguments, {name: values}))


def _bound(given: Given, name: str) -> int | None:
    """The size that this tensor indexes: the reference takes one less, and refuses that."""
    x = given.tensors[name]
    slots = {other.shape[0] * other.shape[1] for other in given.tensors.values() if other.dim() > 2}
    sizes = sorted(
        n for n in given.sizes | given.uses.sizes | slots if x.max() < n < torch.iinfo(x.dtype).max
    )

    def accepts(value: int) -> bool:
        return given.accepts(with_values(given.arguments, {name: x.masked_fill(x >= 0, value)}))

    if not given.refuses_safely:
        return None
    return next((n for n in sizes[:MOST_BOUNDS_TRIED] if not accepts(n) and accepts(n - 1)), None)


def _first_and_last(x: Tensor, bound: int) -> Iterator[tuple[str, Tensor]]:
    """Padding, which is negative, stays where it is."""
    leading = x.reshape(len(x), -1)[:, 0] if x.dim() else x.reshape(1)
    if not len(rows := (leading >= 0).nonzero()):
        return
    for edges in ((bound - 1, 0), (0, bound - 1)):
        flat = x.flatten().clone()
        for row, edge in zip((rows[-1], rows[0]), edges, strict=True):
            place = int(row) * (x.numel() // len(leading))
            flat[flat == edge] = int(flat[place])  # a swap, so that what was distinct stays so
            flat[place] = edge
        yield f"the indices 0 and {bound - 1}", flat.view(x.shape)


def _lengths(given: Given, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """No length grows past the longest, since a slice would accept that in silence."""
    blocks = sorted({*given.constants, *(size for size in given.sizes if size >= 8)})
    edges = [1, *(block + offset for offset in (1, 0, -1) for block in blocks)]
    edges = [edge for edge in dict.fromkeys(edges) if edge <= x.max()]
    for first in range(0, len(edges), x.numel())[:MOST_SETS_OF_LENGTHS]:
        values = list(islice(cycle(edges), first, first + x.numel()))
        shown = ", ".join(map(str, list(dict.fromkeys(values))[:8]))
        yield f"the values {shown}", torch.tensor(values).to(x).view(x.shape)


def _keeps_relations(given: Given, name: str, values: Tensor) -> bool:
    """Slots stay distinct, and a query's length stays within its context's."""
    x = given.tensors[name]
    if given.uses.writes_by_index and len(values.unique()) < len(x.unique()) == x.numel():
        return False
    others = [
        other.to(x.device) for key, other in given.integers.items() if key != name and other.shape == x.shape
    ]
    return all(
        compare(values, other).all() or not compare(x, other).all()
        for other in others
        for compare in (torch.le, torch.ge, torch.lt, torch.gt)
    )
