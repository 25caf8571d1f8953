"""Watches a router's `topk`, to tell for which tokens rounding may choose other experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Choice:
    scores: Tensor  # [tokens, groups, options]
    count: int  # how many of the options are taken


class WatchingChoices(TorchFunctionMode):
    def __init__(self, see: Callable[[Tensor, int], None]) -> None:
        """`see` gets the scores, with the options last, and how many are taken."""
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            self._topk(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
        if input.is_floating_point() and 0 < k < input.shape[dim]:
            self._see((input if largest else -input).movedim(dim, -1), k)


def chose_others(ours: Sequence[Choice], theirs: Sequence[Choice]) -> Tensor:
    """For each token, whether two runs of the same choices took different options."""

    def taken(choice: Choice) -> Tensor:
        return choice.scores.topk(choice.count).indices.sort().values.flatten(1)

    return torch.cat([taken(a) != taken(b) for a, b in zip(ours, theirs, strict=True)], dim=1).any(dim=1)


def closeness(plain: Sequence[Choice], wide: Sequence[Choice]) -> tuple[Tensor, Tensor]:
    """For each token, its narrowest choice's gap, and how far the plain module's scores are off.

    Both are shares of the scores' range. A score of zero or minus infinity marks an option as ruled out.
    """
    gaps, wobbles = [], []
    for rounded, exact in zip(plain, wide, strict=True):
        ours, scores = rounded.scores.double(), exact.scores.double()
        open_ = scores.isfinite() & (scores != 0)
        best = scores.topk(exact.count + 1).values
        span = (best[..., 0] - scores.where(open_, torch.inf).amin(-1)).clamp(min=1e-30)
        gaps.append(((best[..., -2] - best[..., -1]) / span).nan_to_num(torch.inf).amin(-1))
        off = (ours - scores).abs().where(open_ & ours.isfinite() & (ours != 0), 0)
        wobbles.append((off.amax(-1) / span).nan_to_num().amax(-1))
    return torch.stack(gaps).amin(0), torch.stack(wobbles).amax(0)
