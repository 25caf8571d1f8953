"""Expert routing makes rounding jump: two experts with nearly equal scores may swap on any correct run.

So the oracle takes a side's own routes, by answering the model's `topk` calls. For a side whose routes cannot
be read, it runs a request again with its near ties decided the other way, to see how far each step can move.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphparity.trace import END_OF_EXPERTS
from graphparity_modes.models.experts import as_mask, key_budget, watch_choice
from graphparity_modes.models.layers import for_this_thread

# Flips can cancel, so they are tried all at once and also in interleaved groups of layers.
_GROUPS = 3


class Routing(TorchFunctionMode):
    """Decides the `topk` calls of one pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            return self.topk(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        raise NotImplementedError


class CannotFollow(Exception):
    """The model chooses its experts in some other way than by `topk` over their scores."""


class Following(Routing):
    """Gives each token the experts [tokens, layers, k], and notes by how much they lead the others."""

    def __init__(self, blocks: Sequence[Any], experts: Tensor) -> None:
        super().__init__()
        self._blocks, self._experts = blocks, experts
        self._layer: int | None = None
        self._rivals: Tensor | None = None
        self._chosen: Tensor | None = None  # by the running indexer
        self._followed = [False] * len(blocks)
        self.lead, self.scale = torch.zeros(2, *experts.shape[:2], 2, device=experts.device)
        self.lead += torch.inf

    @contextmanager
    def watching(self) -> Iterator[None]:
        if len(self._blocks) != self._experts.shape[1]:
            raise CannotFollow
        with ExitStack() as hooks:
            for layer, block in enumerate(self._blocks):
                hooks.enter_context(
                    block.register_forward_pre_hook(for_this_thread(partial(self._enter, layer)))
                )
                hooks.enter_context(block.register_forward_hook(for_this_thread(partial(self._enter, None))))
                for hook in watch_choice(block, for_this_thread(partial(self._see, layer))):
                    hooks.enter_context(hook)
            yield
        if not all(self._followed):
            raise CannotFollow

    def topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        layer, tokens, width = self._layer, len(self._experts), input.shape[-1]
        if layer is not None and (budget := key_budget(self._blocks[layer])):
            return self._keys(layer, budget, input, k)
        count = 0 if layer is None else getattr(self._blocks[layer].experts, "num_experts", width)
        by_token = input.numel() == tokens * width and dim in (-1, input.ndim - 1) and largest
        if layer is None or not by_token or k >= width or count % width:
            return torch.topk(input, k, dim, largest, sorted)
        scores, experts, size = input.reshape(tokens, width).float(), self._of(layer), count // width
        if experts.max() >= count:
            raise CannotFollow
        wanted = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, experts // size, True)
        chosen = scores.masked_fill(wanted, torch.inf).topk(k).indices
        lead = _lead(scores, wanted, k)
        if size > 1:  # a choice of groups, in which those that no expert came from are unknown
            self._rivals = wanted.repeat_interleave(size, 1)
        elif self._rivals is not None:
            sure = _lead(scores.masked_fill(~self._rivals, -torch.inf), wanted, k)
            lead = torch.where(sure < 0, sure, lead.clamp(min=0))
        self.lead[:, layer, int(size > 1)] = lead
        self.scale[:, layer, int(size > 1)] = scores.nan_to_num(posinf=0, neginf=0).abs().amax(1)
        chosen = chosen.view(*input.shape[:-1], k)
        return torch.return_types.topk((input.gather(-1, chosen), chosen))

    def _keys(self, layer: int, budget: int, input: Tensor, k: int) -> Any:
        """An indexer's choice. Keys that a token cannot see are scored minus infinity."""
        if not input.numel():
            return torch.topk(input, k)
        if input.shape[:-1].numel() != len(self._experts):
            raise CannotFollow
        scores = input.flatten(0, -2).float()
        wanted = as_mask(self._experts[:, layer], budget, scores.shape[1]) & scores.isfinite()
        chosen = scores.masked_fill(wanted, torch.inf).topk(k).indices.view(*input.shape[:-1], k)
        if k < scores.shape[1]:
            chooses = scores.isfinite().sum(1) > k
            self.lead[:, layer, 0] = torch.where(chooses, _lead(scores, wanted, k), torch.inf)
            self.scale[:, layer, 0] = scores.nan_to_num(neginf=0).abs().amax(1)
        self._chosen = chosen.masked_fill(input.gather(-1, chosen).isneginf(), -1).flatten(0, -2)
        return torch.return_types.topk((input.gather(-1, chosen), chosen))

    def _of(self, layer: int) -> Tensor:
        experts = self._experts[:, layer]
        return experts[:, experts[0] < END_OF_EXPERTS]

    def _enter(self, layer: int | None, *hook_arguments: Any) -> None:
        self._layer, self._rivals = layer, None

    def _see(self, layer: int, experts: Tensor) -> None:
        if key_budget(self._blocks[layer]):  # it must hand on the very keys that it was given
            given, self._chosen = experts[:, :0] if self._chosen is None else self._chosen, None
            own, rest = experts.long().tensor_split([given.shape[1]], 1)
            self._followed[layer] = torch.equal(own, given.long()) and bool((rest < 0).all())
        else:
            self._followed[layer] = torch.equal(experts.sort().values.long(), self._of(layer))


def _lead(scores: Tensor, wanted: Tensor, k: int) -> Tensor:
    """How far the last of the wanted is from dropping out of the best k; at most, how far any is."""
    others = scores.masked_fill(wanted, -torch.inf).sort(descending=True).values
    first_out = others.gather(1, (k - wanted.sum(1, keepdim=True)).clamp(min=0))[:, 0]
    best = scores.topk(k + 1).values
    return torch.minimum(
        scores.masked_fill(~wanted, torch.inf).amin(1) - first_out, best[:, -2] - best[:, -1]
    )


class NearTies(Routing):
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

    def topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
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
