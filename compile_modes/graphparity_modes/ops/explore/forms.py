"""The user's values at other magnitudes, and in rows that are a slice of wider ones."""

from collections.abc import Iterator

import torch

from graphparity.stats.constants import MOST_TENSORS_VARIED, ROW_GAP, SMALL_SCALE, STEERING_SCALE
from graphparity_modes.ops.explore.given import Derived, Given, with_values


def magnitudes(given: Given) -> Iterator[Derived]:
    """Small values show an epsilon, and large ones an overflow or a clamp. Weights keep their size."""
    signed = given.signed_floats
    alike = {name: x for name, x in signed.items() if x.shape == next(iter(signed.values())).shape}
    if alike:
        small = with_values(given.arguments, {name: x / SMALL_SCALE for name, x in alike.items()})
        yield Derived(f"{' and '.join(alike)} divided by {SMALL_SCALE}", small, only_if_gross=True)
    for name, x in list(alike.items())[:MOST_TENSORS_VARIED]:
        large = with_values(given.arguments, {name: x * STEERING_SCALE})
        yield Derived(f"{name} times {STEERING_SCALE}", large, only_if_gross=True)


def slices(given: Given) -> dict[str, Derived]:
    """By tensor, laid out as one part of a fused projection is."""
    found: dict[str, Derived] = {}
    storages = [x.untyped_storage() for x in given.tensors.values()]
    for name, x in given.arguments.tensors().items():
        is_plain = type(x) is torch.Tensor and x.is_floating_point() and x.is_contiguous()
        is_free = name not in given.fixed and storages.count(x.untyped_storage()) == 1
        if (
            is_plain
            and is_free
            and x.dim() > 1
            and 1 < len(x) < x.numel()
            and len(found) < MOST_TENSORS_VARIED
        ):
            strides = (x.stride(0) + ROW_GAP, *x.stride()[1:])
            view = x.new_zeros(len(x) * strides[0]).as_strided(x.shape, strides).copy_(x).detach()
            arguments = given.arguments.copy(instead={name: view.requires_grad_(x.requires_grad)})
            found[name] = Derived(f"{name} as a slice of wider rows", arguments)
    return found
