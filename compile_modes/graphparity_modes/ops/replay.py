"""Capture the candidate, then replay it with new values in the same buffers."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from graphparity.base.check import Finding
from graphparity.base.errors import CouldNotRun, UsageError, first_line
from graphparity.ops.case import OpOptions
from graphparity.ops.outcome import Outcome, whole
from graphparity_modes.graph.host_reads import CaptureError
from graphparity_modes.graph.recorders import recorder_for
from graphparity_modes.machine.storage import is_strided
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST, Arena, Watch
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.side import Run, Side, seeded, synchronize
from graphparity_modes.triton_kernels.launches import intercept_launches


class NotRecordable(CouldNotRun):
    """A limit of the recorder, and no fault of the candidate's."""


class Uncapturable(Exception):
    """The candidate did something during capture that no graph can hold."""


@dataclass
class Replayed:
    findings: list[Finding] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)


class _Graph:
    def __init__(self, side: Side, arguments: Arguments, seed: int) -> None:
        self._side, self._seed, self._device = side, seed, side.main_device(arguments)
        self._buffers = side.place(arguments, Arena(FIRST, side.guarded))
        # Taken now, since the call may put other tensors in a list or reshape these in place.
        self._targets = {name: tensor.detach() for name, tensor in self._buffers.tensors().items()}
        host = [x for name, x in self._targets.items() if side.is_on_host(name) and is_strided(x)]
        self.recorder = recorder_for(self._device, host)
        spare = side.place(arguments, Arena(FIRST, side.guarded))
        with seeded(self._device, seed), intercept_launches(side.launches):
            try:
                self.recorder.warm_up(lambda: spare.call(side.function))
                with self._poisoning(), seeded(self._device, seed):
                    self._output, self._replay = self.recorder.capture(
                        lambda: self._buffers.call(side.function)
                    )
            except CouldNotRun:
                raise
            except Exception as error:
                raise Uncapturable(error if isinstance(error, CaptureError) else first_line(error)) from error

    def observe(self) -> Outcome:
        return observe(self._output, self._buffers)

    def replay(self, arguments: Arguments) -> Outcome:
        for name, values in arguments.tensors().items():
            _load(self._targets[name], values)
        with seeded(self._device, self._seed):
            try:
                with self._poisoning():
                    self._replay()
                synchronize(self._device)
            except Exception as error:
                return Outcome(error=first_line(error))
        return self.observe()

    def _poisoning(self) -> Any:
        """Poison new allocations on a CPU, since reused memory could still hold the right answer."""
        on_cpu = self._device.type == "cpu" and self._side.watched
        return Watch(Arena(FIRST, guarded=False)) if on_cpu else nullcontext()


def replay(
    side: Side, baseline: OpBaseline, first: Run, given: Arguments | None, options: OpOptions
) -> Replayed:
    graph = _Graph(side, baseline.arguments, options.seed)
    result = Replayed(evidence={"recorder": graph.recorder.name, "captures": 1, "replays": 1})
    on_cpu = side.main_device(baseline.arguments).type == "cpu"
    captured = graph.observe() if on_cpu else None  # a CPU runs what it records
    again = graph.replay(baseline.arguments)
    if _differs(again, first.outcome) and (findings := baseline.compare(again).findings):
        if captured and not baseline.compare(captured).findings:
            raise NotRecordable(
                "a replay on a CPU misses some of its work, as it would a native kernel's that is not "
                "registered with torch.library"
            )
        result.findings += [_in_replay(finding, "the same values") for finding in findings]
        return result
    for arguments in [given] if given else _new_values(side, baseline.arguments, first):
        # The reference goes first: values that it refuses must not reach a kernel.
        try:
            fresh = OpBaseline(baseline.side, arguments, options)
            refusal = fresh.run.outcome.error
        except CouldNotRun as failure:
            refusal = failure.reason
        if refusal and given:
            raise UsageError(f"the reference refuses replay_inputs ({refusal}); give values that it takes")
        if refusal:
            continue
        replayed, direct = graph.replay(arguments), side.run(arguments, FIRST, options.seed)
        result.evidence.update(replays=2, new_values_in=_changed(baseline.arguments, arguments) or "nothing")
        if _differs(replayed, direct.outcome):
            findings = fresh.compare(replayed).findings
            result.findings += [_in_replay(finding, "new values") for finding in findings]
        elif given:  # the caller vouches for these, so they are a test of the kernel as well
            result.findings += direct.faults or fresh.compare(replayed).findings
        break
    return result


def _differs(one: Outcome, other: Outcome) -> bool:
    return bool(one.differences(other)) or one.aliases != other.aliases


def _in_replay(finding: Finding, values: str) -> Finding:
    place = whole("capture", finding.tensor, "").place
    return replace(finding, kind="capture", place=place, message=f"replayed with {values}, {finding.message}")


def _changed(old: Arguments, new: Arguments) -> str:
    return ", ".join(observe(None, old).differences(observe(None, new)))


def _new_values(side: Side, arguments: Arguments, first: Run) -> Iterator[Arguments]:
    """Yield varied inputs, most changed first. A kernel's integers stay: they may be offsets or links."""
    has_kernels = side.launches.count or first.watch.library_calls
    for changes_integers in (True, False):
        varied = arguments.copy()
        for name, tensor in varied.tensors().items():
            if not is_strided(tensor) or not tensor.numel():
                continue
            rolled = tensor.roll(1, 0) if tensor.dim() and tensor.itemsize > 1 else tensor
            with suppress(NotImplementedError):  # a dtype with no arithmetic keeps its values
                if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1):
                    _load(tensor, 0.75 * rolled)
                elif changes_integers and side.is_on_host(name):  # a smaller length is the safe way to go
                    _load(
                        tensor,
                        ~tensor if tensor.dtype is torch.bool else tensor - (tensor > 0).to(tensor.dtype),
                    )
                elif changes_integers and not has_kernels:
                    _load(tensor, tensor.roll(1, 0) if tensor.dim() else tensor.clone())
        yield varied


def _load(target: torch.Tensor, values: torch.Tensor) -> None:
    if is_strided(target):
        for dimension, stride in enumerate(target.stride()):
            if stride == 0 and target.shape[dimension]:  # an expanded tensor holds each value once
                target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
    target.copy_(values)
