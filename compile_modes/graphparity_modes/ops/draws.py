"""Calls both sides of a random op many times, and hands their draws to the test of distributions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from graphparity.errors import CouldNotRun, first_line
from graphparity.ops.api import OpOptions
from graphparity.ops.compare import OpComparison, compare_outcomes
from graphparity.ops.distribution import OpDraws, compare_draws
from graphparity.ops.outcome import Array, Outcome, whole
from graphparity.stats.constants import FALSE_ALARM_RISK
from graphparity.workers.serve import heartbeat
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.observe import named_leaves, observe
from graphparity_modes.ops.side import OpCall, OpSide, load, seeded
from graphparity_modes.triton_kernels.launches import intercept_launches

_WANTED_DRAWS = 2**17  # of all elements together; they show 63% in place of 60%
_FEWEST_CALLS, _MOST_CALLS, _MOST_PILOT_CALLS = 512, 2**16, 4096
_MOST_INTERPRETED_CALLS = 2048  # each takes milliseconds a program
_MOST_WORK = 2**27  # elements of input, over all calls
_MOST_ELEMENTS = 8192  # of one result
_Source = tuple[Callable[[], Any], Arguments]  # makes one more call, on these tensors


class _Unlike(Exception):
    """One call's result has another form than the first's."""


class DrawCollector:
    def __init__(self, options: OpOptions) -> None:
        self._options, self._tests = options, 0
        self.calls = 0
        self.notes: list[str] = []
        self.evidence: dict[str, Any] = {}

    def compare(
        self, side: OpSide, baseline: OpBaseline, first: OpCall, source: _Source | None = None
    ) -> OpComparison:
        """Compare the reference's draws with the candidate's, or with those of `source`."""
        expected, arguments = baseline.run.outcome, baseline.arguments
        names = _results(arguments, expected, first.outcome)
        for name in expected.differences(first.outcome).keys() - set(names):
            if expected.values[name].data is None:
                raise CouldNotRun(f"{name} differs, and is no number to take a distribution of; return one")
        picks = {name: _picks(expected.values[name].shape) for name in names}
        if not any(pick.size for pick in picks.values()):
            return OpComparison()
        self.calls = self._options.calls or _calls(side, arguments, max(pick.size for pick in picks.values()))
        self._tests += 1
        sample = partial(self._sample, baseline=baseline, picks=picks)
        try:
            pilot = sample(baseline.side, 1, min(self.calls, _MOST_PILOT_CALLS))
            reference = sample(baseline.side, 2, self.calls)
        except _Unlike as unlike:
            raise CouldNotRun(f"the reference's {unlike}; pad it to one shape") from None
        try:
            candidate = sample(side, 3, self.calls, source=source)
        except _Unlike as unlike:
            return OpComparison((whole("shape", None, f"the candidate's {unlike}"),))
        except CouldNotRun:
            raise
        except Exception as error:
            return OpComparison(
                (whole("exception", None, f"on a later call, the candidate raised {first_line(error)}"),)
            )
        if (
            baseline.run.watch.draws
            and not baseline.run.drew_random
            and all(map(_is_constant, reference.values()))
        ):
            raise CouldNotRun(
                "the reference draws the same in every call; draw its seed inside it, from torch"
            )
        draws = {
            name: OpDraws(pilot[name], reference[name], candidate[name], expected.values[name], picks[name])
            for name in names
            if picks[name].size
        }
        # A result that is not drawn at all is judged as in any other check.
        steady = {
            name
            for name in draws
            if _is_constant(pilot[name], reference[name]) and _is_constant(candidate[name])
        }
        draws = {name: one for name, one in draws.items() if source or name not in steady}
        undrawn = replace(baseline.expectation, outcome=_without(expected, set(draws)))
        exact = OpComparison() if source else compare_outcomes(undrawn, _without(first.outcome, set(draws)))
        if not draws:
            self.notes.append("neither side's result varied from call to call")
            return exact
        # These shares sum to 1, however many times a check samples.
        share = 1 / (self._tests * (self._tests + 1) * self._options.examples)
        comparison, power = compare_draws(draws, baseline.expectation, FALSE_ALARM_RISK * share)
        self.evidence = self.evidence or {
            "calls": self.calls,
            "false_alarms": "at most 1 check in a million",
            "would_detect": power,
        }
        for name, pick in picks.items():
            if pick.size < (size := math.prod(expected.values[name].shape)):
                self.notes.append(
                    f"of {name}, {pick.size} of {size} elements were sampled: both ends of each dimension"
                )
        return OpComparison((*exact.findings, *comparison.findings), exact.tally + comparison.tally)

    def _sample(
        self,
        side: OpSide,
        stream: int,
        calls: int,
        baseline: OpBaseline,
        picks: dict[str, Array],
        source: _Source | None = None,
    ) -> dict[str, Array]:
        arguments, seed = baseline.arguments, (self._options.seed + 7919 * (3 * self._tests + stream)) % 2**62
        placed = source[1] if source else side.place(arguments, Arena(FIRST, side.guarded))
        call = source[0] if source else partial(side.call, placed)
        for offset, (_, value) in enumerate(placed.items(), 1):
            if isinstance(value, torch.Generator):  # each side got a copy in the same state
                value.manual_seed(seed + offset)
        originals = arguments.tensors()
        written = [(x.detach(), originals[name]) for name, x in placed.tensors().items() if name in picks]
        shapes = {name: baseline.run.outcome.values[name].shape for name in picks}
        indices = {name: torch.from_numpy(x) for name, x in picks.items() if x.size < math.prod(shapes[name])}
        rows: dict[str, list[torch.Tensor]] = {name: [] for name in picks}
        builds, side.launches.gpu_compile = side.launches.gpu_compile, False
        try:
            with seeded(side.main_device(arguments), seed), intercept_launches(side.launches):
                for count in range(calls):
                    if count % 64 == 0:
                        heartbeat()
                    for target, values in written:
                        load(target, values)
                    outputs, inputs = named_leaves(call(), placed)
                    for name, kept in rows.items():
                        value = outputs.get(name, inputs.get(name))
                        if value is None or (tensor := torch.as_tensor(value).detach()).shape != shapes[name]:
                            raise _Unlike(f"{name} did not have the shape {list(shapes[name])} in every call")
                        kept.append(tensor.flatten()[indices[name]] if name in indices else tensor.clone())
        finally:
            side.launches.gpu_compile = builds
        return {name: _array(torch.stack(kept)).reshape(calls, -1) for name, kept in rows.items()}


def _results(arguments: Arguments, expected: Outcome, actual: Outcome) -> list[str]:
    """The outputs that are numbers, and the inputs that either side writes."""
    before = observe(None, arguments)
    written = (
        before.differences(expected).keys() | before.differences(actual).keys()
    ) - actual.holding_gradients()
    return [
        name
        for name, value in expected.values.items()
        if (name in written or not value.is_input)
        and (value.data is not None or value.kind in ("int", "bool"))
    ]


def _calls(side: OpSide, arguments: Arguments, elements: int) -> int:
    most = _MOST_INTERPRETED_CALLS if "the interpreter" in side.launches.kernels.values() else _MOST_CALLS
    affordable = _MOST_WORK // max(1, sum(x.numel() for x in arguments.tensors().values()))
    return max(_FEWEST_CALLS, min(_WANTED_DRAWS // elements, affordable, most))


def _picks(shape: tuple[int, ...]) -> Array:
    """The flat positions to sample, as a grid. Long runs of the last dimension show noise that repeats."""
    kept = list(shape)
    while math.prod(kept) > _MOST_ELEMENTS:
        widest = int(np.argmax([*kept[:-1], kept[-1] / 256]))
        widest = widest if kept[widest] > 1 else len(kept) - 1
        kept[widest] = (kept[widest] + 1) // 2
    ends = [
        np.r_[: count - count // 2, size - count // 2 : size] for count, size in zip(kept, shape, strict=True)
    ]
    return np.asarray(
        np.ravel_multi_index(np.ix_(*ends), shape) if shape and all(shape) else np.zeros(shape, int)
    )


def _array(tensor: torch.Tensor) -> Array:
    if tensor.is_complex():
        tensor = tensor.real + math.pi * tensor.imag
    return tensor.cpu().to(torch.float64 if tensor.is_floating_point() else torch.long).numpy()


def _is_constant(*samples: Array) -> bool:
    return all((rows == samples[0][0]).all() for rows in samples)


def _without(outcome: Outcome, names: set[str]) -> Outcome:
    return Outcome({name: value for name, value in outcome.values.items() if name not in names})
