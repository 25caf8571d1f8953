"""Copies what passes through chosen modules into fixed buffers, which compiled and captured steps can do."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphparity.base.serving import Serving
from graphparity.explain.departure import Point
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.step import prepare_step, step_inputs
from graphparity_modes.machine import private
from graphparity_modes.modules.boundary import MAIN, after, before, inputs_of, outputs_of

# Primes, so that a dimension of either size can only be the batch or the tokens.
_ROWS, _TOKENS = 5, 7


class Taps:
    """Watches each input and output that has one vector a token, or one for each token that gets logits."""

    def __init__(
        self,
        model: Any,
        modules: Mapping[str, Any],
        scored: int,
        tokens: int,
        device: torch.device,
        serving: Serving | None = None,
    ) -> None:
        """Size the buffers for steps of at most `tokens` tokens, of which at most `scored` get logits."""
        self.buffers: dict[Point, Tensor] = {}  # in the order in which the model fills them
        self.scored_only: set[Point] = set()  # these see only the tokens that get logits
        for point, shape in _survey(model, modules, device, serving):
            if shape[:2] == (_ROWS, _TOKENS) or shape[:1] == (_ROWS * _TOKENS,):
                size = (tokens, shape.numel() // (_ROWS * _TOKENS))
            elif shape[:2] == (_ROWS, 1) and len(shape) == 3:
                size = (scored, shape[2])
                self.scored_only.add(point)
            else:
                continue
            self.buffers[point] = buffer = torch.zeros(size, device=device)
            private.keep_address(buffer)
            _hook(modules[point.module], point, partial(_store, buffer))


def _store(buffer: Tensor, tensor: Tensor) -> None:
    vectors = tensor.reshape(-1, buffer.shape[1])
    buffer[: vectors.shape[0]].copy_(vectors)


def _survey(
    model: Any, modules: Mapping[str, Any], device: torch.device, serving: Serving | None
) -> list[tuple[Point, torch.Size]]:
    """The shape at each point that one eager step passes exactly once."""
    passed: list[tuple[Point, torch.Size]] = []

    def note(point: Point, tensor: Tensor) -> None:
        passed.append((point, tensor.shape))

    step, _ = prepare_step(model, [_TOKENS], device, serving)
    points = [point for name in modules for point in (Point(name, "input"), Point(name, "output"))]
    handles = [_hook(modules[point.module], point, partial(note, point)) for point in points]
    with torch.compiler.set_stance("force_eager"):
        step(*step_inputs([Feed([0] * _TOKENS, 0, 0)] * _ROWS, device), _TOKENS, False)
    for handle in handles:
        handle.remove()
    times = Counter(point for point, _ in passed)
    return [(point, shape) for point, shape in passed if times[point] == 1]


def _hook(module: torch.nn.Module, point: Point, see: Callable[[Tensor], None]) -> Any:
    def see_first(tensor: Tensor | None) -> None:
        if tensor is not None:
            see(tensor)

    if point.what == "input":
        return before(module, lambda arguments: see_first(inputs_of(arguments).get(MAIN)))
    return after(module, lambda output: see_first(next(iter(outputs_of(output).values()), None)))
