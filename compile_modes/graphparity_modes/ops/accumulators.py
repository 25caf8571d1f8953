"""Tells a half-precision accumulator from harmless rounding, on inputs whose sums rise and then fall.

There the running total is far larger than the terms and the result, so only its own rounding grows.
"""

from collections.abc import Iterator, Sequence

import torch

from graphparity.base.check import Finding
from graphparity.ops.outcome import whole
from graphparity.ops.tolerance import accumulated_error
from graphparity_modes.machine.storage import is_strided
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST
from graphparity_modes.ops.new_values import load
from graphparity_modes.ops.side import Side

_SHORTEST_SUM, _MOST_TRIES = 32, 6
# A result this far off is not rounding: the made-up values are outside what the kernel accepts.
_BEYOND_ROUNDING = 1000.0


def half_accumulators(side: Side, baseline: OpBaseline, suspects: Sequence[str]) -> list[Finding]:
    for along, arguments in _rising_and_falling(baseline.arguments):
        if isinstance(probe := baseline.with_values(arguments), str):
            continue
        outcome, truth = side.run(arguments, FIRST, baseline.options.seed).outcome, probe.expectation.truth()
        for name in (name for name in suspects if name in truth.reach and name in outcome.values):
            expected, actual = probe.run.outcome.values[name].data, outcome.values[name].data
            if expected is None or actual is None or expected.shape != actual.shape:
                continue
            roundoff = probe.expectation.coarsest
            error = accumulated_error(expected, actual, truth.exact[name], truth.reach[name], roundoff)
            if 1 < error < _BEYOND_ROUNDING:
                message = (
                    f"it is about twice as far off as the reference or more, and {error:.1f} times the limit "
                    f"when a sum along {along} rises and then falls; keep the running total in float32"
                )
                return [whole("precision", name, message)]
    return []


def _rising_and_falling(arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
    """All floats positive, but for the second half of one dimension of one tensor, longest first."""
    floats = {
        name: x
        for name, x in arguments.tensors().items()
        if x.is_floating_point() and is_strided(x) and x.itemsize > 1 and x.numel()
    }
    # A tensor with no negative value may be a weight or a probability, which must stay so.
    signed = {name: x for name, x in floats.items() if (x < 0).any() and (x > 0).any()}
    axes = [(size, name, dim) for name, x in signed.items() for dim, size in enumerate(x.shape)]
    axes.sort(key=lambda axis: -axis[0])
    for size, name, dim in [axis for axis in axes if axis[0] >= _SHORTEST_SUM][:_MOST_TRIES]:
        varied = arguments.copy()
        for other in signed:
            values = torch.where(signed[other].isfinite(), signed[other].abs(), signed[other])
            if other == name:
                values.narrow(dim, size // 2, size - size // 2).neg_()
            load(varied.tensors()[other], values)
        yield f"dimension {dim} of {name}", varied
