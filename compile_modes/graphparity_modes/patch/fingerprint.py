"""What a model does in one prefill and one decode step: the proof that a patch took effect."""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.step import Feed, forward_parameters, make_step, step_inputs
from graphparity_modes.machine import private
from graphparity_modes.machine.memory import without_collection

_PREFILL = (Feed([5, 3, 8, 1, 9, 2], 0, 0), Feed([7, 4, 6], 0, 1))
_DECODE = (Feed([1], 6, 0), Feed([2], 3, 1))
_SPAN = 8
# Generous, since quantized activations amplify rounding, and the first run is never a compiled one.
_ROUNDINGS, _FINEST_BIT = 32, 2.0**-10


@dataclass(frozen=True, eq=False)
class Fingerprint:
    functions: frozenset[object]
    operators: tuple[str, ...]
    logits: torch.Tensor
    repeatable: bool
    settled: bool  # its very first step, which no check ever compares, was no different beyond rounding

    def differences(self, other: "Fingerprint") -> list[str]:
        changed = {
            "functions": self.functions != other.functions,
            "ATen ops": self.operators != other.operators,
            "numbers": self.repeatable and not torch.equal(self.logits, other.logits),
        }
        return [name for name, differs in changed.items() if differs]


class _OperatorLog(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def fingerprint(model: Any, device: torch.device) -> Fingerprint:
    step = make_step(
        model, SlotCache(model.config, [_SPAN] * len(_PREFILL), device), forward_parameters(model)
    )

    def run() -> torch.Tensor:
        prefill = step(*step_inputs(_PREFILL, device), _SPAN, False)
        decode = step(*step_inputs(_DECODE, device), _SPAN, False)
        return torch.cat([prefill, decode]).nan_to_num()

    functions: set[object] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            functions.add(frame.f_code)

    # The first runs also get lazy imports and one-time warnings out of the way.
    with torch.compiler.set_stance("force_eager"):  # this one allocates the cache
        first = run()
    second = run()
    with _OperatorLog() as operators:
        run()
    with without_collection():  # a finaliser is not one of the model's functions
        profiler = sys.getprofile()
        sys.setprofile(note)
        try:
            last = run()
        finally:
            sys.setprofile(profiler)
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    rounding = _ROUNDINGS * max(torch.finfo(dtype).eps, _FINEST_BIT) * last.amax(-1).abs().max()
    settled = bool((first - last).abs().max() <= rounding)
    return Fingerprint(frozenset(functions), tuple(operators.names), last, torch.equal(second, last), settled)
