"""An op check from end to end: inputs → trial, or a search for a failing one → Check."""

import functools
import os
import reprlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from graphparity.base.judgement import Judgement
from graphparity.errors import Unavailable, UsageError, unknown
from graphparity.ops.api import OpCase
from graphparity.ops.compare import Expectation
from graphparity.results.check import OpenCheck
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import require_device, triton_device
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.explore.explorer import explore
from graphparity_modes.ops.explore.invariance import judge_invariance
from graphparity_modes.ops.explore.probabilities import judge_probabilities
from graphparity_modes.ops.judgement import judge_trial, open_op_check
from graphparity_modes.ops.saved import load_inputs, save_inputs
from graphparity_modes.ops.search import holds_strategies, search
from graphparity_modes.ops.side import is_within
from graphparity_modes.ops.trial import OpTrial
from graphparity_modes.triton_kernels.log import WantsGpu

T = TypeVar("T")


def run_op_case(case: OpCase) -> OpenCheck:
    started = time.monotonic()
    return settled(_run, case) + Judgement(seconds=time.monotonic() - started)


def settled(action: Callable[[OpCase], T], case: OpCase) -> T | OpenCheck:
    """Run `action` without gradients, once its devices are found; retry on the GPU if a kernel wants it."""
    try:
        for device in filter(None, (case.options.device, case.options.reference_device)):
            require_device(device)
    except Unavailable as lack:
        return open_op_check(case).not_run(lack)
    # Leaving inference mode turns gradients on, so the order matters.
    with torch.inference_mode(False), torch.no_grad():
        try:
            return action(case)
        except WantsGpu:
            return action(replace(case, options=replace(case.options, device=triton_device())))


def _run(case: OpCase) -> OpenCheck:
    options, (inputs, kwargs) = case.options, given_inputs(case)
    if holds_strategies((inputs, kwargs)):
        check, arguments = search(inputs, kwargs, options, functools.partial(run_trial, case))
    else:
        trial = run_trial(replace(case, options=replace(options, examples=1)), inputs, kwargs, explores=True)
        check, arguments = judge_trial(trial), trial.arguments
    if check.findings and options.save:
        return check + Judgement(notes=(_save(options.save, arguments),))
    return check


def given_inputs(case: OpCase) -> tuple[Any, dict[str, Any]]:
    if not isinstance(case.inputs, str | os.PathLike):
        return case.inputs, case.kwargs
    inputs, kwargs = load_inputs(case.inputs)
    return inputs, kwargs | case.kwargs


def named_arguments(case: OpCase, inputs: Any, kwargs: dict[str, Any]) -> Arguments:
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list):
        raise UsageError(f"inputs must be a tuple of arguments, such as (x, y), not {reprlib.repr(inputs)}")
    arguments = Arguments(tuple(inputs), kwargs).named_after(case.reference, case.candidate)
    tensors = arguments.tensors()
    for parameter in case.options.on_host:
        if not any(is_within(name, parameter) for name in tensors):
            raise unknown("on_host tensor", parameter, tensors)
    if name := next((name for name, tensor in tensors.items() if tensor.is_meta), None):
        raise UsageError(f"{name} is on the meta device, so it has no values; make it on a real one")
    return arguments


def run_trial(
    case: OpCase,
    inputs: Any,
    kwargs: dict[str, Any],
    stored: Expectation | None = None,
    explores: bool = False,
) -> OpTrial:
    """Run both sides on these inputs. A `stored` expectation replaces the live reference's results."""
    arguments = named_arguments(case, inputs, kwargs)
    trial = OpTrial(case, arguments, _replay_arguments(case, arguments), stored)
    if case.candidate is case.reference and trial.device == trial.reference.main_device(arguments):
        raise UsageError(
            "the candidate is its own reference on the same device, which proves nothing; "
            "give another candidate, a mode or another device"
        )
    with private.borrowed_dynamo(), private.uncached_compilers():
        trial.run()
        if private.hit_recompile_limit() and not trial.mode:
            trial.site.doubt(
                "Dynamo hit its recompile limit and fell back to eager; call torch.compiler.reset()"
            )
        if case.options.invariant and judge_trial(trial).close().ok:
            trial.derived = judge_invariance(trial)
        if case.options.random and judge_trial(trial).close().ok:
            trial.derived += judge_probabilities(trial)
        if explores and judge_trial(trial).close().ok:
            said, failing = explore(trial)
            trial.derived, trial.arguments = trial.derived + said, failing or arguments
    return trial


def _replay_arguments(case: OpCase, arguments: Arguments) -> Arguments | None:
    if case.replay_inputs is None:
        return None
    if len(case.replay_inputs) == len(arguments.args):
        given = replace(arguments, args=case.replay_inputs)
        if str(given) == str(arguments):
            return given
    raise UsageError(f"replay_inputs may differ from inputs only in the tensors' values; match {arguments}")


def _save(path: str, arguments: Arguments) -> str:
    try:
        save_inputs(path, arguments.args, arguments.kwargs)
    except UsageError as error:  # it must not cost the findings
        return f"the inputs were not saved: {error}"
    return f"the inputs are saved; to run them again, pass {path!r} as inputs"
