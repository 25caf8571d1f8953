"""Whether an op's gradients can be compared, which ones, and with what upstream gradients."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from graphparity.base.judgement import Finding
from graphparity.errors import CouldNotRun, UsageError
from graphparity.ops.outcome import GRADIENT, Outcome, whole
from graphparity.stats.constants import STASHED_GRADIENT
from graphparity_modes.ops.arguments import Arguments, leaves
from graphparity_modes.ops.backward import Backward
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.side import OpSide

# How torch, or an author, says that code is not meant for training.
_NO_BACKWARD = re.compile(
    r"NotImplementedError|no autograd formula|derivative for .* is not implemented|"
    r"(?i:backward( pass)? (is )?not (implemented|supported))|"
    r"Can't call numpy|don't support automatic differentiation|[Ii]nference tensors|"
    r"leaf Variable that requires grad|does not support (autograd|backward|gradients|training)"
)


@dataclass(frozen=True, eq=False)
class Training:
    reference: OpSide
    candidate: OpSide
    arguments: Arguments


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    training: Training | None = None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()


def plan_training(side: OpSide, baseline: OpBaseline, written: set[str]) -> TrainingPlan:
    demanded, seed = baseline.options.gradients, baseline.options.seed
    arguments = _requiring_gradients(baseline.arguments) if demanded else baseline.arguments
    own = _parameters(baseline.side.function)
    has_inputs = any(x.requires_grad for x in arguments.tensors().values())
    if not has_inputs and not own:
        if demanded:
            raise UsageError("gradients=True needs a float input or a parameter; pass one, or leave it out")
        return TrainingPlan()
    theirs = _parameters(side.function)
    twins = {
        name: theirs[name] if name in theirs and theirs[name].shape == x.shape else x
        for name, x in own.items()
    }
    ours, its = Backward(own, written), Backward(twins, written)
    reference, candidate = replace(baseline.side, backward=ours), replace(side, backward=its)

    def error_of(one: OpSide) -> str:
        return one.run(arguments, FIRST, seed).outcome.error or ""

    refusal = error_of(reference)
    if not refusal and not ours.results:
        return _without_reference("no result of the reference has a backward", demanded)
    try:
        error = error_of(candidate)
    except CouldNotRun as failure:
        if not refusal:
            raise
        error = failure.reason  # a compiler refuses what its reference does
    if _NO_BACKWARD.search(error) or not (error or its.results):
        return _without_backward(error, demanded, has_inputs)
    notes = []
    if unmatched := ours.reached - its.reached if not (error or demanded) else set():
        notes.append(
            f"not compared: the gradient of {', '.join(sorted(unmatched))}, which the candidate lacks"
        )
    ours.own, its.own = (
        {n: x for n, x in one.own.items() if n in ours.reached - unmatched} for one in (ours, its)
    )
    if not refusal and not has_inputs and not ours.own:
        return TrainingPlan(notes=tuple(notes))
    if not refusal and not error and (cut := [name for name in ours.results if name not in its.results]):
        message = "it has a backward in the reference only; if that is meant, detach it there"
        return TrainingPlan(findings=tuple(whole("gradient", name, message) for name in cut))
    if not refusal:
        arguments = replace(arguments, upstream=_upstream(ours.results, seed))
        refusal, error = error_of(reference), error_of(candidate)
    if refusal:  # a candidate that can be trained must not pass unseen
        is_needed = demanded or (has_inputs and not error)
        return _without_reference(f"with gradients on, the reference raised {refusal}", is_needed)
    if _NO_BACKWARD.search(error):
        return _without_backward(error, demanded, has_inputs)
    return TrainingPlan(Training(reference, candidate, arguments), notes=tuple(notes))


def stashed_gradients(baseline: OpBaseline, first: Outcome, findings: Sequence[Finding]) -> frozenset[str]:
    """The inputs that a forward left holding their gradients, as fused losses do, if all else is right."""
    arguments, seed = baseline.arguments, baseline.options.seed
    names = {finding.tensor or "" for finding in findings}
    trained = {name for name, x in arguments.tensors().items() if x.requires_grad}
    if not names or not names <= trained or any(finding.kind != "mutation" for finding in findings):
        return frozenset()
    reference = replace(baseline.side, backward=(backward := Backward({}, set())))
    reference.run(arguments, FIRST, seed)
    ones = {name: torch.ones_like(x) for name, x in backward.results.items()}
    values = reference.run(replace(arguments, upstream=ones), FIRST, seed).outcome.values
    for name in names:
        gradient = values[GRADIENT + name].data if GRADIENT + name in values else None
        left = first.values[name].data
        if gradient is None or left is None or gradient.shape != left.shape:
            return frozenset()
        if not np.abs(left - gradient).max() <= STASHED_GRADIENT * np.abs(gradient).max():
            return frozenset()
    return frozenset(names)


def _without_reference(reason: str, is_needed: bool | None) -> TrainingPlan:
    if is_needed:
        raise CouldNotRun(f"gradients could not be compared: {reason}; mend that, or pass gradients=False")
    return TrainingPlan(notes=(f"gradients were not compared: {reason}",))


def _without_backward(error: str, demanded: bool | None, has_inputs: bool) -> TrainingPlan:
    reason = "the candidate has no backward" + (f" ({error[:160]})" if error else "")
    if demanded:
        return TrainingPlan(findings=(whole("gradient", None, f"{reason}, and gradients=True demands one"),))
    if has_inputs:  # a module's own parameters require gradients whether or not it is ever trained
        raise CouldNotRun(
            f"an input requires a gradient, and {reason}; if it is never trained, pass gradients=False"
        )
    return TrainingPlan(notes=(f"gradients were not compared: {reason}; gradients=True demands one",))


def _parameters(function: Any) -> dict[str, torch.Tensor]:
    module = getattr(function, "__self__", function)
    if not isinstance(module, torch.nn.Module):
        return {}
    return {name: x for name, x in leaves(module, "self") if getattr(x, "requires_grad", False)}


def _requiring_gradients(arguments: Arguments) -> Arguments:
    if any(x.requires_grad for x in arguments.tensors().values()):
        return arguments
    copy = arguments.copy()
    modules = [x for x in (*copy.args, *copy.kwargs.values()) if isinstance(x, torch.nn.Module)]
    buffers = {id(buffer) for module in modules for buffer in module.buffers()}
    for tensor in copy.tensors().values():
        if (
            (tensor.is_floating_point() or tensor.is_complex())
            and tensor.itemsize > 1
            and id(tensor) not in buffers
        ):
            tensor.requires_grad_()
    return copy


def _upstream(results: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed ^ 0x5EED)  # the inputs may have been drawn with `seed`
    upstream = {}
    for name, result in results.items():
        dtype = torch.complex64 if result.is_complex() else torch.float32
        values = torch.randn(result.shape, generator=generator, dtype=dtype, device="cpu")
        if result.numel() == 1:  # near 1, a backward that ignores it would pass
            values = -2 - values.abs().to(dtype)
        upstream[name] = values.to(result.device, result.dtype)
    return upstream


def with_another_forward(side: OpSide, other: Arguments) -> OpSide:
    """The side with a forward on `other` before each backward, as when two layers share one kernel."""
    assert side.backward is not None
    placed = side.place(replace(other, upstream={}), Arena(FIRST, guarded=False))
    meanwhile = partial(replace(side.backward), side.function, placed)
    return replace(side, backward=replace(side.backward, meanwhile=meanwhile))


def upstream_layouts(arguments: Arguments) -> Iterator[tuple[str, Arguments, Arguments | None]]:
    """Each other way in which autograd hands over gradients, and the same values laid out plainly."""
    upstream = arguments.upstream

    def changed(change: Any) -> Arguments:
        return replace(
            arguments, upstream={name: change(x) if x.numel() > 1 else x for name, x in upstream.items()}
        )

    if any(x.numel() > 1 for x in upstream.values()):
        if any(x.dim() > 1 for x in upstream.values()):  # dense, so that empty_like copies its strides
            yield "transposed", changed(lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)), arguments
        yield "strided", changed(lambda x: torch.stack((x, -x), -1)[..., 0]), arguments
        expanded = changed(lambda x: (-2 - x.flatten()[0].abs()).to(x.dtype).expand(x.shape))
        plain = replace(arguments, upstream={name: x.contiguous() for name, x in expanded.upstream.items()})
        yield "expanded", expanded, plain
    if len(upstream) > 1:
        for name in (next(iter(upstream)), next(reversed(upstream))):
            yield f"given for {name} only", replace(arguments, upstream={name: upstream[name]}), None
