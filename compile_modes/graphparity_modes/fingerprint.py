"""What a model does in one prefill and one decode step: the proof that a patch took effect."""

import gc
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from graphparity_modes import private
from graphparity_modes.step import prepare_step, step_inputs

_PROMPTS = ([5, 3, 8, 1, 9, 2], [7, 4, 6])
_SPAN = 8


@dataclass(frozen=True, eq=False)
class Fingerprint:
    functions: frozenset[object]
    operators: tuple[str, ...]
    logits: torch.Tensor
    repeatable: bool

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
    step, _ = prepare_step(model, [_SPAN] * len(_PROMPTS), device)
    lengths, slots = [len(prompt) for prompt in _PROMPTS], range(len(_PROMPTS))

    def run() -> torch.Tensor:
        prefill = step(*step_inputs(_PROMPTS, [0, 0], slots, max(lengths), device), _SPAN, False)
        decode = step(*step_inputs([[1], [2]], lengths, slots, 1, device), _SPAN, False)
        return torch.cat([prefill, decode]).nan_to_num()

    functions: set[object] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            functions.add(frame.f_code)

    # The first runs also get lazy imports and one-time warnings out of the way.
    first = run()
    with _OperatorLog() as operators:
        run()
    profiler, collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # a finaliser is not one of the model's functions
    sys.setprofile(note)
    try:
        last = run()
    finally:
        sys.setprofile(profiler)
        if collecting:
            gc.enable()
    return Fingerprint(frozenset(functions), tuple(operators.names), last, torch.equal(first, last))
