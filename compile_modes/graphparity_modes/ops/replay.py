"""Capture the candidate, then replay it with new values in the same buffers."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from graphparity.base.judgement import Finding
from graphparity.errors import CouldNotRun, first_line
from graphparity.ops.compare import Truth, compare_outcomes
from graphparity.ops.outcome import Outcome, whole
from graphparity_modes.graph.recorders import recorder_for
from graphparity_modes.graph.tape import CaptureError
from graphparity_modes.machine.devices import synchronize
from graphparity_modes.machine.storage import is_strided
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.draws import DrawCollector
from graphparity_modes.ops.guards import FIRST, Arena, Watch
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.side import OpCall, OpSide, load_all, seeded
from graphparity_modes.triton_kernels.launches import intercept_launches

# Other seeds on which replays must equal calls: all of these, or until this many gave another result.
_SEEDS, _TELLING_SEEDS = 32, 8


class NotRecordable(CouldNotRun):
    """A limit of the recorder, and no fault of the candidate's."""


class Uncapturable(Exception):
    """The candidate did something during capture that no graph can hold."""


@dataclass
class GraphFindings:
    findings: list[Finding] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)


class _Graph:
    def __init__(self, side: OpSide, arguments: Arguments, seed: int) -> None:
        self._side, self._device = side, side.main_device(arguments)
        self.buffers = side.place(arguments, Arena(FIRST, side.guarded))
        # Taken now, since the call may put other tensors in a list or reshape these in place.
        self._targets = {name: tensor.detach() for name, tensor in self.buffers.tensors().items()}
        host = [x for name, x in self._targets.items() if side.is_on_host(name) and is_strided(x)]
        self._generators = {name: x for name, x in self.buffers.items() if isinstance(x, torch.Generator)}
        self.recorder = recorder_for(self._device, host, list(self._generators.values()))
        spare = side.place(arguments, Arena(FIRST, side.guarded))
        with seeded(self._device, seed), intercept_launches(side.launches):
            try:
                self.recorder.warm_up(lambda: side.call(spare))
                with self._poisoning(), seeded(self._device, seed):
                    self._output, self._replay = self.recorder.capture(lambda: side.call(self.buffers))
            except CouldNotRun:
                raise
            except Exception as error:
                raise Uncapturable(error if isinstance(error, CaptureError) else first_line(error)) from error

    def observe(self) -> Outcome:
        return observe(self._output, self.buffers)

    def replay(self, arguments: Arguments, seed: int) -> Outcome:
        load_all(self._targets, arguments)
        for name, given in arguments.items():
            if name in self._generators:  # a call gets a copy in this state
                self._generators[name].set_state(given.get_state())
        with seeded(self._device, seed):
            try:
                with self._poisoning():
                    self._replay()
                synchronize(self._device)
            except Exception as error:
                return Outcome(error=first_line(error))
        return self.observe()

    def draw(self) -> Any:
        """Replay as it is, with the generators wherever the last replay left them."""
        self._replay()
        return self._output

    def _poisoning(self) -> Any:
        """Poison new allocations on a CPU, since reused memory could still hold the right answer."""
        on_cpu = self._device.type == "cpu" and self._side.watched
        return Watch(Arena(FIRST, guarded=False)) if on_cpu else nullcontext()


def capture_failure(side: OpSide, baseline: OpBaseline) -> BaseException | None:
    """What a capture of this side raises. None too if it does not run on that device at all."""
    try:
        if not side.run(baseline.arguments, FIRST, baseline.options.seed).outcome.error:
            _Graph(side, baseline.arguments, baseline.options.seed)
    except Uncapturable as refusal:
        return refusal.__cause__
    except CouldNotRun:
        pass
    return None


def replay(
    side: OpSide, baseline: OpBaseline, first: OpCall, fresh: OpBaseline | None, sampler: DrawCollector
) -> GraphFindings:
    """Replay with the same values, with other seeds if it draws, and with the new values of `fresh`."""
    seed, random = baseline.options.seed, baseline.options.random
    graph = _Graph(side, baseline.arguments, seed)
    result = GraphFindings(evidence={"recorder": graph.recorder.name, "captures": 1, "replays": 1})
    on_cpu = side.main_device(baseline.arguments).type == "cpu"
    captured = graph.observe() if on_cpu else None  # a CPU runs what it records
    again = graph.replay(baseline.arguments, seed)
    findings = _beyond_rounding(baseline, first.outcome, again) if random and first.drew_random else []
    if _differs(again, first.outcome) and not findings:
        findings = list(baseline.compare(again, first).findings)
    if findings and captured and not _is_wrong(baseline, first, captured):
        raise NotRecordable(
            "a replay on a CPU misses some of its work, as it would a native kernel's that is not "
            "registered with torch.library"
        )
    words = "the same values"
    if first.drew_random and not findings:
        findings = _frozen_draws(graph, side, baseline, first, result)
        words = "another seed, it does not draw anew"
    if random and not again.error and (findings or not first.drew_random):  # it need not draw as a call does
        drawn = sampler.compare(side, baseline, first, (graph.draw, graph.buffers))
        result.evidence["replays"] += sampler.calls
        result.findings += [_in_replay(finding, "the same values") for finding in drawn.findings]
        return result
    result.findings += [_in_replay(finding, words) for finding in findings]
    if findings or fresh is None:
        return result
    replayed, direct = graph.replay(fresh.arguments, seed), side.run(fresh.arguments, FIRST, seed)
    result.evidence["replays"] += 1
    result.evidence["new_values_in"] = _changed(baseline.arguments, fresh.arguments) or "nothing"
    if _differs(replayed, direct.outcome):
        wrong = (
            _beyond_rounding(fresh, direct.outcome, replayed) if random else fresh.compare(replayed).findings
        )
        result.findings += [_in_replay(finding, "new values") for finding in wrong]
    return result


def _is_wrong(baseline: OpBaseline, first: OpCall, outcome: Outcome) -> bool:
    if baseline.options.random:
        return bool(_beyond_rounding(baseline, first.outcome, outcome))
    return bool(baseline.compare(outcome, first).findings)


def _frozen_draws(
    graph: _Graph, side: OpSide, baseline: OpBaseline, first: OpCall, result: GraphFindings
) -> list[Finding]:
    """A draw that was made on the host is right for the capture's seed, and for no other."""
    telling = 0
    for seed in range(baseline.options.seed + 1, baseline.options.seed + 1 + _SEEDS):
        direct = side.run(baseline.arguments, FIRST, seed).outcome
        result.evidence["replays"] += 1
        if findings := _beyond_rounding(baseline, direct, graph.replay(baseline.arguments, seed)):
            return findings
        if (telling := telling + _differs(direct, first.outcome)) == _TELLING_SEEDS:
            break
    return []


def _beyond_rounding(baseline: OpBaseline, direct: Outcome, replayed: Outcome) -> list[Finding]:
    """How a replay differs from a call of the candidate itself."""
    findings = compare_outcomes(replace(baseline.expectation, outcome=direct, truth=Truth), replayed).findings
    return [
        replace(
            x, message=x.message.replace("the reference", "a call").replace("the candidate", "the replay")
        )
        for x in findings
    ]


def _differs(one: Outcome, other: Outcome) -> bool:
    return bool(one.differences(other)) or one.aliases != other.aliases


def _in_replay(finding: Finding, values: str) -> Finding:
    place = whole("capture", finding.tensor, "").place
    return replace(finding, kind="capture", place=place, message=f"replayed with {values}: {finding.message}")


def _changed(old: Arguments, new: Arguments) -> str:
    return ", ".join(observe(None, old).differences(observe(None, new)))
