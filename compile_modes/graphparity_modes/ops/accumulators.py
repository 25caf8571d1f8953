"""Tells a half-precision accumulator from harmless rounding, on inputs whose sums rise and then fall.

There the running total is far larger than the terms and the result, so only its own rounding grows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from graphparity.base.judgement import Finding
from graphparity.ops.outcome import Array, whole
from graphparity.ops.tolerance import accumulated_error, coarseness
from graphparity.stats.constants import BEYOND_ROUNDING, COARSE_MULTIPLE
from graphparity_modes.machine.storage import is_strided
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST
from graphparity_modes.ops.side import OpSide, load

_Arrays = tuple[Array, Array, Array, Array]

_SHORTEST_SUM, _MOST_TRIES = 32, 6
_ENOUGH_ELEMENTS, _MOST_SAMPLES = 512, 32


def half_accumulators(side: OpSide, baseline: OpBaseline, suspects: Sequence[str]) -> list[Finding]:
    cleared: set[str] = set()
    for along, arguments in _rising_and_falling(baseline.arguments):
        for name, arrays in _measure(side, baseline, arguments).items():
            if name not in suspects or name in cleared:
                continue
            error = accumulated_error(*arrays, baseline.expectation.coarsest)
            if not 1 < error < BEYOND_ROUNDING:
                continue
            # Partial sums that are rounded once each fail there too, but cost little on ordinary values.
            if (multiple := _coarseness(side, baseline, name)) > COARSE_MULTIPLE:
                message = (
                    f"it is {multiple:.1f} times as far off as the reference, and {error:.1f} times the "
                    f"limit when a sum along {along} rises and then falls; keep the running total in float32"
                )
                return [whole("precision", name, message)]
            cleared.add(name)
    return []


def _measure(side: OpSide, baseline: OpBaseline, arguments: Arguments) -> dict[str, _Arrays]:
    """By result: the reference's values, the candidate's, the exact ones, and their reach."""
    if isinstance(probe := baseline.with_values(arguments), str):
        return {}
    theirs = side.run(arguments, FIRST, baseline.options.seed).outcome.values
    truth = probe.expectation.truth()
    found = {}
    for name in (name for name in truth.reach if name in theirs):
        expected, actual = probe.run.outcome.values[name].data, theirs[name].data
        if expected is not None and actual is not None and expected.shape == actual.shape:
            found[name] = (
                expected.ravel(),
                actual.ravel(),
                truth.exact[name].ravel(),
                truth.reach[name].ravel(),
            )
    return found


def _coarseness(side: OpSide, baseline: OpBaseline, name: str) -> float:
    """On the given values, and for a small result also on those values with other signs."""
    # The inputs may have been drawn with the check's own seed, and their signs would follow these.
    arguments, generator = baseline.arguments, torch.Generator().manual_seed(baseline.options.seed ^ 0x516E)
    samples: list[_Arrays] = []
    while len(samples) < _MOST_SAMPLES and sum(len(one[0]) for one in samples) < _ENOUGH_ELEMENTS:
        if (arrays := _measure(side, baseline, arguments).get(name)) is None:
            break
        samples.append(arrays)
        arguments = baseline.arguments.copy()
        for tensor in _signed(arguments).values():
            flips = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device) < 0.5
            load(tensor, torch.where(flips & tensor.isfinite(), -tensor, tensor))
    return (
        coarseness(*(np.concatenate([one[part] for one in samples]) for part in range(3))) if samples else 0.0
    )


def _signed(arguments: Arguments) -> dict[str, torch.Tensor]:
    """The floats of both signs. One with no negative value may be a probability, which must stay so."""
    return {
        name: x
        for name, x in arguments.tensors().items()
        if x.is_floating_point() and is_strided(x) and x.itemsize > 1 and (x < 0).any() and (x > 0).any()
    }


def _rising_and_falling(arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
    """All floats positive, but for the second half of one dimension of one tensor, longest first."""
    signed = _signed(arguments)
    axes = [(size, name, dim) for name, x in signed.items() for dim, size in enumerate(x.shape)]
    axes.sort(key=lambda axis: -axis[0])
    for size, name, dim in [axis for axis in axes if axis[0] >= _SHORTEST_SUM][:_MOST_TRIES]:
        varied = arguments.copy()
        for other, tensor in signed.items():
            values = torch.where(tensor.isfinite(), tensor.abs(), tensor)
            if other == name:
                values.narrow(dim, size // 2, size - size // 2).neg_()
            load(varied.tensors()[other], values)
        yield f"dimension {dim} of {name}", varied
