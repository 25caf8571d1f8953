"""Both sides on one set of inputs: call, compare, call again, capture and replay, opcheck."""

from typing import Any

import numpy as np
import torch

from graphparity.base.check import Finding, Tally
from graphparity.base.errors import CouldNotRun, Unavailable
from graphparity.base.mode import Mode
from graphparity.ops.case import OpCase
from graphparity.ops.compare import Expectation
from graphparity.ops.outcome import Outcome, whole
from graphparity_modes.graph.host_reads import CaptureError, HostRead, NumpyRead
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.library import opcheck
from graphparity_modes.ops.modes import ModeFunction
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.replay import NotRecordable, Uncapturable, replay
from graphparity_modes.ops.second_run import second_run
from graphparity_modes.ops.side import Run, Side, seeded
from graphparity_modes.triton_kernels.log import LaunchLog


class BothRaised(CouldNotRun):
    """Both sides raised, so these inputs are outside what the op accepts."""


class Trial:
    def __init__(
        self,
        case: OpCase,
        arguments: Arguments,
        replay_arguments: Arguments | None = None,
        stored: Expectation | None = None,
    ) -> None:
        self._stored = stored
        self.case, self.arguments, self._replay_arguments = case, arguments, replay_arguments
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.evidence: dict[str, dict[str, Any]] = {}
        self.tally = Tally()
        self.failure: CouldNotRun | None = None
        self.baseline: OpBaseline | None = None
        self.mode: ModeFunction | None = None
        options = case.options
        self.reference = Side(
            "the reference", case.reference, _device(options.reference_device), options.on_host
        )
        self.candidate = Side("the candidate", case.reference, _device(options.device), options.on_host)
        self.device = self.candidate.main_device(arguments)
        wants_gpu = options.device is None and torch.cuda.is_available()
        self.candidate.launches = LaunchLog(
            options.gpu_compile, prefer_gpu=wants_gpu and self.device.type == "cpu"
        )
        self.site = Site(self.device)

    def run(self) -> "Trial":
        try:
            self._run()
        except CouldNotRun as failure:
            self.failure = failure
        errors = self.candidate.launches.compile_errors
        self.findings += [whole("gpu compile", None, f"{name}: {error}") for name, error in errors.items()]
        return self

    def _run(self) -> None:
        options, side = self.case.options, self.candidate
        self.baseline = baseline = OpBaseline(self.reference, self.arguments, options)
        baseline.expectation = self._stored or baseline.expectation
        side.owns_gaps = self.reference.owns_gaps
        if isinstance(self.case.candidate, Mode):
            side.function = self.mode = ModeFunction(self.case.candidate, self.case.reference, self.site)
            side.watched = not self.mode.parts
        else:
            side.function = self.case.candidate

        refused = BothRaised(f"both sides raised, so nothing was compared: {baseline.run.outcome.error}")
        try:
            first = side.run(self.arguments, FIRST, options.seed)
        except CouldNotRun as failure:
            raise (refused if baseline.run.outcome.error else failure) from None
        self.findings += first.faults
        if first.faults and first.outcome.error:
            return  # it was stopped at the fault
        if first.outcome.error and baseline.run.outcome.error:
            raise refused
        comparison = baseline.compare(first.outcome)
        self.tally = comparison.tally
        if not first.outcome.error and not baseline.run.outcome.error:
            exactly = options.deterministic and self.mode is None
            self.findings += second_run(side, baseline, first, options.seed, exactly)
        # Poison that shows in a tensor is a symptom, and its cause has been named.
        poisoned = {f.tensor: f.count or 0 for f in self.findings if f.kind != "nondeterministic"}
        self.findings += [
            f for f in comparison.findings if not 0 < (f.count or 0) <= poisoned.get(f.tensor, 0)
        ]
        if self.findings:
            return
        self._require_something_compared(first.outcome)
        if self.mode.graph if self.mode else options.capture:
            self._replay(baseline, first)
        if options.opcheck and not self.findings:
            self._opcheck(first)

    def _require_something_compared(self, outcome: Outcome) -> None:
        if all(value.text == "None" for value in outcome.values.values()):
            raise CouldNotRun("the op takes nothing and returns nothing, so nothing was compared")
        outputs = {name: x for name, x in outcome.values.items() if not x.is_input and x.text != "None"}
        unseen = ", ".join(f"{name} is {value}" for name, value in outputs.items() if value.opaque)
        if all(value.opaque for value in outputs.values()) and not self._changes_an_input(outcome):
            if unseen:
                raise CouldNotRun(f"{unseen}, which cannot be looked into; return its tensors or numbers")
            self.notes.append("neither side returned anything or changed an input")
        elif unseen:
            self.notes.append(f"only its type was compared: {unseen}")

    def _changes_an_input(self, outcome: Outcome) -> bool:
        changed = observe(None, self.arguments).differences(outcome)
        return any(value.is_input and name in changed for name, value in outcome.values.items())

    def _replay(self, baseline: OpBaseline, first: Run) -> None:
        try:
            replayed = replay(self.candidate, baseline, first, self._replay_arguments, self.case.options)
        except Uncapturable as refusal:
            cause = refusal.__cause__
            if isinstance(cause, CaptureError) and not self._is_to_blame(cause, baseline, first):
                self._not_replayed(NotRecordable(str(refusal)))
            else:
                hint = "" if self.mode else "; if it is never to run in a graph, pass capture=False"
                self.findings.append(whole("capture", None, f"it cannot be captured: {refusal}{hint}"))
        except (NotRecordable, Unavailable) as limit:
            self._not_replayed(limit)
        else:
            self.findings += replayed.findings
            self.evidence["graph"] = replayed.evidence

    def _is_to_blame(self, refusal: CaptureError, baseline: OpBaseline, first: Run) -> bool:
        """Whether a failed capture is a finding. It is not for host code as uncapturable as its reference."""
        if not isinstance(refusal, HostRead):
            return False
        if self.mode or self.candidate.launches.count or first.watch.library_calls:
            return True
        return not isinstance(refusal, NumpyRead) and not baseline.run.watch.reads_on_host

    def _not_replayed(self, reason: CouldNotRun) -> None:
        if self.mode:
            raise reason
        self.notes.append(f"not replayed in a graph: {reason}")

    def _opcheck(self, first: Run) -> None:
        calls = dict(first.watch.library_calls)
        if private.is_library_operator(operator := private.operator_of(self.case.candidate)):
            calls[operator] = self.candidate.place(self.arguments, Arena(FIRST, guarded=False))
        floats = [value.data for value in first.outcome.values.values() if value.format]
        comparable = self.case.options.deterministic and not first.drew_random and not self._has_undefined()
        comparable &= not any(np.isnan(data).any() for data in floats if data is not None)
        for operator, arguments in calls.items():
            if not arguments.tensors():  # opcheck itself fails on those
                continue
            with seeded(self.device, self.case.options.seed):
                passed, problem = opcheck(operator, arguments, comparable)
            self.evidence.setdefault("opcheck", {})[str(operator)] = f"passed {len(passed)} tests"
            if isinstance(problem, Finding):
                self.findings.append(problem)
            elif problem:
                self.notes.append(problem)

    def _has_undefined(self) -> bool:
        return bool(self.baseline and self.baseline.expectation.undefined)


def _device(name: str | None) -> torch.device | None:
    return None if name is None else torch.device(name)
