"""Both sides on one set of inputs: call, compare, call again, replay, opcheck, and then the backward."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from graphparity.base.judgement import Finding, Judgement, Tally
from graphparity.errors import CouldNotRun, Unavailable, UsageError
from graphparity.mode import Mode
from graphparity.ops.api import OpCase
from graphparity.ops.compare import Expectation
from graphparity.ops.outcome import GRADIENT, NothingCompared, Outcome, require_substance, whole
from graphparity.workers.serve import heartbeat
from graphparity_modes.graph.tape import CaptureError, HostRead, NumpyRead
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import triton_device
from graphparity_modes.ops.accumulators import half_accumulators
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.draws import DrawCollector
from graphparity_modes.ops.further_calls import second_run, stale_inputs
from graphparity_modes.ops.gradients import (
    Training,
    plan_training,
    stashed_gradients,
    upstream_layouts,
    with_another_forward,
)
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.library import opcheck
from graphparity_modes.ops.modes import ModeFunction
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.replay import NotRecordable, Uncapturable, capture_failure, replay
from graphparity_modes.ops.side import OpCall, OpSide, new_values, seeded
from graphparity_modes.triton_kernels.log import LaunchLog, describe_config
from graphparity_modes.watch.fallbacks import Fallbacks

_NONE = "the backward gives None; if it is never trained, pass gradients=False"
_UNDECLARED = (
    "the forward overwrites it with its gradient, and autograd is not told, so any other use of it trains "
    "wrongly in silence; work on a copy, or call torch.autograd.graph.increment_version on it"
)
_REUSE = "with a gradient, so nothing may read that afterwards"


class OpTrial:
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
        self.outcome = Outcome()  # the candidate's
        self.trained: tuple[OpSide, OpBaseline, Outcome] | None = None  # the same, with the backward
        self.has_unsorted = False  # the candidate asked for a top-k in any order
        self.written: set[str] = set()  # the inputs that the op changes
        self.derived = Judgement()  # what other inputs showed
        options = case.options
        self.reference = OpSide(
            "the reference", case.reference, _device(options.reference_device), options.on_host
        )
        self.candidate = OpSide("the candidate", case.reference, _device(options.device), options.on_host)
        self.device = self.candidate.main_device(arguments)
        wants_gpu = options.device is None and triton_device() is not None
        self.candidate.launches = LaunchLog(
            options.gpu_compile, prefer_gpu=wants_gpu and self.device.type == "cpu", tries_configs=True
        )
        self.site = Site(self.device)
        self._sampler = DrawCollector(options)

    def run(self) -> "OpTrial":
        try:
            self._run()
        except CouldNotRun as failure:
            self.failure = failure
            self.tally = Tally() if isinstance(failure, NothingCompared) else self.tally
        self._collect_compile_errors()
        self.notes += self._sampler.notes
        if self._sampler.evidence:
            self.evidence["random"] = self._sampler.evidence
        return self

    def kept_by_user(self) -> frozenset[str]:
        """The tensors that `replay_inputs` leaves as they are, as it must a mask that a kernel ignores."""
        if self._replay_arguments is None:
            return frozenset()
        changed = observe(None, self.arguments).differences(observe(None, self._replay_arguments))
        return frozenset(self.arguments.tensors().keys() - changed.keys())

    def _collect_compile_errors(self) -> None:
        if not any(finding.kind == "gpu compile" for finding in self.findings):
            errors = self.candidate.launches.compile_errors
            self.findings += [
                whole("gpu compile", None, f"{name}: {error}") for name, error in errors.items()
            ]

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
        captures = bool(self.mode.graph) if self.mode else options.capture
        first = self._examine(side, baseline, self._replay_arguments, captures)
        may_lend = options.gradients is not False and not self._stored
        if may_lend and (lent := stashed_gradients(baseline, first.outcome, self.findings)):
            if undeclared := sorted(lent - first.declared):
                self.findings = [whole("mutation", name, _UNDECLARED) for name in undeclared]
                return
            self.notes.append(f"the forward overwrites {', '.join(sorted(lent))} {_REUSE}")
            self.reference.lent, self.findings, self.tally = lent, [], Tally()
            self.baseline = baseline = OpBaseline(self.reference, self.arguments, options)
            first = self._examine(side, baseline, self._replay_arguments, captures)
        self.outcome, self.has_unsorted = first.outcome, first.watch.has_unsorted
        self.written = self._changed_inputs(baseline)
        if options.opcheck and not self.findings:
            self._opcheck(first)
        if options.gradients is not False and not self.findings:
            plan = plan_training(side, baseline, self.written)
            self.findings += plan.findings
            self.notes += plan.notes
            if plan.training:
                self._train(plan.training)

    def _examine(self, side: OpSide, baseline: OpBaseline, given: Arguments | None, captures: bool) -> OpCall:
        """Check a forward, or a forward with its backward. The first check with a finding ends it."""
        launches, before = side.launches, len(side.launches.tried)
        launches.configs.clear()
        first = self._call(side, baseline)
        self._name_configs(list(launches.tried)[before:])
        for name, configs in list(launches.configs.items()):
            for config in configs[int(self.device.type == "cpu") :]:  # the interpreter has run the first
                if not self.findings:
                    self._try_config(side, baseline, name, config)
        if self.findings:
            return first
        self.notes += require_substance(first.outcome, self._changed_inputs(baseline))
        if baseline.run.drew_random and not baseline.options.random and not self._stored:
            seed = baseline.options.seed ^ 1  # a frozen seed of the candidate's may happen to be the check's
            other = OpBaseline(baseline.side, baseline.arguments, replace(baseline.options, seed=seed))
            self.findings += other.compare(side.run(other.arguments, FIRST, seed).outcome).findings
        fresh = self._fresh(side, baseline, first, given) if captures or given or not self.mode else None
        if fresh and not self.mode and not self.findings:
            findings, notes = stale_inputs(side, baseline, first, fresh, self._sampler)
            self.findings += findings
            self.notes += [] if given else notes
        if captures and not self.findings:
            self._replay(side, baseline, first, fresh)
        if given and fresh and not self.findings:  # the caller vouches for these, so they test the kernel too
            self._call(side, fresh, thorough=False)
        return first

    def _call(self, side: OpSide, baseline: OpBaseline, thorough: bool = True) -> OpCall:
        """Call the candidate and compare. Only a `thorough` call is repeated, and counted."""
        options, expected = self.case.options, baseline.run.outcome
        refused = NothingCompared(f"both sides raised, so nothing was compared: {expected.error}")
        fallbacks = Fallbacks()
        try:
            with nullcontext() if self.mode else fallbacks.watching(names=True):
                first = side.run(baseline.arguments, FIRST, options.seed)
        except CouldNotRun as failure:
            raise (refused if expected.error else failure) from None
        if fallbacks.missing and not (first.outcome.error or self.mode or side.launches.finished):
            self.site.doubt(
                f"the candidate may have fallen back, since its code caught {next(iter(fallbacks.missing))}"
            )
        self.findings += first.faults
        if first.faults and first.outcome.error:
            return first  # it was stopped at the fault
        if first.outcome.error and expected.error:
            raise refused
        missing = side.backward.missing if side.backward else set()
        comparison = baseline.compare(first.outcome, first)
        if not first.outcome.error and not expected.error:
            if thorough:
                exactly = options.deterministic and self.mode is None
                self.findings += second_run(side, baseline, first, options.seed, exactly)
            if options.random and not self.findings and {x.kind for x in comparison.findings} <= {"shape"}:
                comparison = self._sampler.compare(side, baseline, first)
        is_counted = thorough and not side.launches.chosen
        counted = comparison.tally if is_counted else Tally(margin=comparison.tally.margin)
        self.tally += counted
        # Poison that shows in a tensor is a symptom, and its cause has been named.
        poisoned = {f.tensor: f.count or 0 for f in self.findings if f.kind != "nondeterministic"}
        self.findings += [
            whole("gradient", f.tensor, _NONE) if f.tensor in missing else f
            for f in comparison.findings
            if not 0 < (f.count or 0) <= poisoned.get(f.tensor, 0)
        ]
        if thorough and comparison.coarse and not self.findings:
            self.findings += half_accumulators(side, baseline, comparison.coarse)
        return first

    def _try_config(self, side: OpSide, baseline: OpBaseline, kernel: str, config: Any) -> None:
        heartbeat()
        side.launches.chosen = kernel, config
        try:
            self._call(side, baseline)
        finally:
            side.launches.chosen = None
        self._name_configs([(kernel, describe_config(config))])

    def _name_configs(self, configs: Sequence[tuple[str, str]]) -> None:
        if configs:
            self._collect_compile_errors()
            self._qualify("with " + " and ".join(f"{name}'s config ({config})" for name, config in configs))

    def _qualify(self, words: str) -> None:
        self.findings = list(qualified(self.findings, words))

    def _train(self, training: Training) -> None:
        side, options = training.candidate, self.case.options
        baseline = OpBaseline(training.reference, training.arguments, options)
        first = self._examine(side, baseline, None, captures=bool(self.mode and self.mode.graph))
        self.notes += baseline.notes
        self.trained = side, baseline, first.outcome
        if any(GRADIENT not in (finding.tensor or "") for finding in self.findings):
            self._qualify("with its backward (gradients=False leaves that out)")
        layouts = ["contiguous"]
        for layout, arguments, plain in upstream_layouts(training.arguments):
            if self.findings:
                break
            layouts.append(layout)
            # Equal values in another layout must give an equal result. If they do, there is no more to learn.
            run = side.run(arguments, FIRST, options.seed)
            same = first if plain is training.arguments else plain and side.run(plain, FIRST, options.seed)
            if not same or run.faults or _differs_in_results(run.outcome, same.outcome):
                self._call(side, OpBaseline(training.reference, arguments, options), thorough=False)
                self._qualify(f"with an upstream gradient that is {layout}")
        is_open = not (self.findings or self.mode or baseline.reused)
        if is_open and (fresh := self._fresh(side, baseline, first, None)):
            interrupted = with_another_forward(side, fresh.arguments)
            outcome = interrupted.run(baseline.arguments, FIRST, options.seed).outcome
            if _differs_in_results(outcome, first.outcome):
                self._call(interrupted, baseline, thorough=False)
                self._qualify("with another forward before its backward")
        changed = first.outcome.differences(baseline.run.outcome).keys()
        if reused := sorted(first.outcome.holding_gradients() & changed - self.reference.lent):
            self.notes.append(f"the backward overwrites {', '.join(reused)} {_REUSE}")
        names = [
            name.removeprefix(GRADIENT) for name in baseline.run.outcome.values if name.startswith(GRADIENT)
        ]
        self.evidence["gradients"] = {"of": names, "upstream": layouts}

    def _changed_inputs(self, baseline: OpBaseline) -> set[str]:
        changed = observe(None, baseline.arguments).differences(baseline.run.outcome)
        return {name for name, x in baseline.run.outcome.values.items() if x.is_input and name in changed}

    def _fresh(
        self, side: OpSide, baseline: OpBaseline, first: OpCall, given: Arguments | None
    ) -> OpBaseline | None:
        """The reference on new values. It goes first: values that it refuses must not reach a kernel."""
        for arguments in [given] if given else new_values(side, baseline.arguments, first):
            if not isinstance(fresh := baseline.with_values(arguments), str):
                return fresh
            if given:
                raise UsageError(f"the reference refuses replay_inputs ({fresh}); give values that it takes")
        return None

    def _replay(self, side: OpSide, baseline: OpBaseline, first: OpCall, fresh: OpBaseline | None) -> None:
        try:
            replayed = replay(side, baseline, first, fresh, self._sampler)
        except Uncapturable as refusal:
            if not self._is_to_blame(refusal.__cause__, side, baseline, first):
                self._not_replayed(NotRecordable(str(refusal)))
            else:
                hint = "" if self.mode else "; if it is never to run in a graph, pass capture=False"
                self.findings.append(whole("capture", None, f"it cannot be captured: {refusal}{hint}"))
        except (NotRecordable, Unavailable) as limit:
            self._not_replayed(limit)
        else:
            self.findings += replayed.findings
            self.evidence["graph"] = replayed.evidence

    def _is_to_blame(
        self, cause: BaseException | None, side: OpSide, baseline: OpBaseline, first: OpCall
    ) -> bool:
        """Whether a failed capture is a finding. It is not for host code as uncapturable as its reference."""
        if isinstance(cause, CaptureError) and not isinstance(cause, HostRead):
            return False
        reads_values = self.device.type == "cpu" or first.watch.reads_on_host
        if self.mode or (reads_values and (side.launches.count or first.watch.library_calls)):
            return True
        is_read = isinstance(cause, HostRead)
        if isinstance(cause, NumpyRead) or (is_read and baseline.run.watch.reads_on_host):
            return False
        theirs = capture_failure(replace(baseline.side, device=side.device, launches=LaunchLog()), baseline)
        return theirs is None or isinstance(theirs, HostRead) != is_read

    def _not_replayed(self, reason: CouldNotRun) -> None:
        if self.mode:
            raise reason
        self.notes.append(f"not replayed in a graph: {reason}")

    def _opcheck(self, first: OpCall) -> None:
        calls = dict(first.watch.library_calls)
        if private.is_library_operator(operator := private.operator_of(self.case.candidate)):
            calls[operator] = self.candidate.place(self.arguments, Arena(FIRST, guarded=False))
        floats = [value.data for value in first.outcome.values.values() if value.format]
        comparable = self.case.options.deterministic and not first.drew_random and not self._has_undefined()
        comparable &= not self.case.options.random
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


def qualified(findings: Iterable[Finding], words: str) -> tuple[Finding, ...]:
    return tuple(replace(finding, message=f"{words}: {finding.message}") for finding in findings)


def _differs_in_results(one: Outcome, other: Outcome) -> bool:
    return bool(one.differences(other).keys() - one.holding_gradients() - other.holding_gradients())


def _device(name: str | None) -> torch.device | None:
    return None if name is None else torch.device(name)
