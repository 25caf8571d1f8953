"""Makes a reference break the exact ties of its top-k, sort and argmax in another way that is as right."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from graphparity.ops.outcome import Outcome
from graphparity_modes.machine import private
from graphparity_modes.machine.storage import tensors_in

_aten = torch.ops.aten
# Each op that chooses by rank, and whether it takes the largest when no argument says.
CHOOSERS = {
    **dict.fromkeys((_aten.topk.default, _aten.argmax.default, _aten.max.dim), True),
    **dict.fromkeys((_aten.sort.default, _aten.sort.stable, _aten.argmin.default, _aten.min.dim), False),
}
_CUTS = (_aten.slice, _aten.select, _aten.split, _aten.split_with_sizes)
_MOST_OFFSETS = 3


def is_unsorted(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return func is _aten.topk.default and not (args[4] if len(args) > 4 else kwargs.get("sorted", True))


class OtherOrder(private.DispatchMode):
    """Gives each unsorted top-k in another order."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if is_unsorted(func, args, kwargs or {}) and args[0].dim():
            for tensor in output:
                tensor.copy_(tensor.roll(1, args[2] if len(args) > 2 else -1))
        return output


class _Rebreak(private.DispatchMode):
    """Among equal values, prefers those that a hint names, and then the first or the last.

    An unsorted top-k is given in that order of preference.
    """

    def __init__(self, hints: Sequence[torch.Tensor] = (), offset: int = 0, last: bool = False) -> None:
        super().__init__()
        self._hints, self._turn, self._last = hints, offset, last
        self._if_cut: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_operator(func) and func.overloadpacket in _CUTS:
            for indices, other in self._if_cut:
                if args[0] is indices:
                    indices.copy_(other)
        output = func(*args, **kwargs)
        if func not in CHOOSERS or not args[0].dim() or not args[0].numel():
            return output
        given = dict(zip(private.parameter_names(func), args, strict=False)) | kwargs
        dim = given.get("dim", None if func.overloadpacket in (_aten.argmax, _aten.argmin) else -1)
        values, dim = (args[0].flatten(), 0) if dim is None else (args[0], dim)
        largest = given.get("largest", given.get("descending", CHOOSERS[func]))
        indices = tensors_in(output)[-1]
        order, rank = self._order(values.movedim(dim, -1), largest, dim)
        count = indices.numel() * order.shape[-1] // order.numel()
        chosen = order[..., :count]
        if unsorted := is_unsorted(func, args, kwargs):
            chosen = chosen.gather(-1, rank.gather(-1, chosen).argsort(dim=-1))
        other = chosen.movedim(-1, dim).reshape(indices.shape)
        if unsorted:
            output[0].copy_(values.gather(dim, other))
        if given.get("stable"):  # it promises an order, unless it only serves as a top-k
            self._if_cut.append((indices, other))
        else:
            indices.copy_(other)
        return output

    def _order(self, values: torch.Tensor, largest: bool, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        length, rows = values.shape[-1], values[..., 0].numel()
        places = torch.arange(length, device=values.device)
        rank = (length + (places.flip(0) if self._last else places)).expand(values.shape).clone()
        if fitting := [x for x in self._hints if x.numel() % rows == 0 and 0 < x.numel() <= values.numel()]:
            hint = fitting[self._turn % len(fitting)].to(values.device)
            hint = hint.movedim(dim, -1) if hint.dim() == values.dim() else hint
            hint = hint.reshape(*values.shape[:-1], -1).clamp(0, length - 1)
            rank.scatter_(-1, hint, places[: hint.shape[-1]].expand(hint.shape))
            self._turn += 1
        preferred = rank.argsort(dim=-1)
        by_value = values.gather(-1, preferred).argsort(dim=-1, descending=largest, stable=True)
        return preferred.gather(-1, by_value), rank


def tie_breaks(
    choices: Sequence[torch.Tensor], outcome: Outcome
) -> Iterator[tuple[Callable[[], _Rebreak], bool]]:
    """Ways to break ties: as the candidate's own `choices` did, by position, and as its `outcome` dictates.

    A hint only orders equal values, so no hint can make the reference choose a wrong one, or one twice.
    """
    for offset in range(min(len(choices), _MOST_OFFSETS)):
        yield partial(_Rebreak, choices, offset), False
    yield _Rebreak, False
    yield partial(_Rebreak, last=True), False
    arrays = [x.data for x in sorted(outcome.values.values(), key=lambda x: x.is_input) if x.data is not None]
    returned = [torch.from_numpy(x.astype("int64")) for x in arrays if x.dtype.kind in "iu"]
    for offset in range(min(len(returned), _MOST_OFFSETS)):
        yield partial(_Rebreak, returned, offset), True
