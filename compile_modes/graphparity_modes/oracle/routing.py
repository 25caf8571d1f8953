"""Expert routing makes rounding jump: two experts with nearly equal scores may swap on any correct run.

The oracle watches the model's `topk` calls. If a request has such near ties, it runs that request again
with them decided the other way. How far each step moves is that step's own allowance; no other step's
limit grows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Flips can cancel, so they are tried all at once and also in interleaved groups of layers.
_GROUPS = 3


class NearTies(TorchFunctionMode):
    def __init__(self, margin: float, flip: frozenset[int] = frozenset()) -> None:
        """`flip` holds the indices of the `topk` calls whose near ties go to the runner-up."""
        super().__init__()
        self._margin, self._flip = margin, flip
        self._calls = 0
        self._tied_calls: list[int] = []

    def alternatives(self) -> list["NearTies"]:
        tied = self._tied_calls
        if not tied:
            return []
        groups = {frozenset(tied[first::_GROUPS]) for first in range(min(_GROUPS, len(tied)))}
        return [NearTies(self._margin, flip) for flip in (*groups, frozenset(range(self._calls)))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            return self._topk(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        call, self._calls = self._calls, self._calls + 1
        if not input.is_floating_point() or not 0 < k < input.shape[dim]:
            return torch.topk(input, k, dim, largest, sorted)
        values, indices = torch.topk(input, k + 1, dim, largest)
        last, runner_up = values.narrow(dim, k - 1, 1), values.narrow(dim, k, 1)
        scale = input.nan_to_num(posinf=0, neginf=0).abs().amax(dim, keepdim=True)
        tied = (last - runner_up).abs() <= self._margin * scale
        if tied.any():
            self._tied_calls.append(call)
        chosen = indices.narrow(dim, 0, k).clone()
        if call in self._flip:
            slot = chosen.narrow(dim, k - 1, 1)
            slot.copy_(torch.where(tied, indices.narrow(dim, k, 1), slot))
        return torch.return_types.topk((input.gather(dim, chosen), chosen))
