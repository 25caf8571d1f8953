"""Puts a model on its device. Layers that do not fit lie on idle devices beside it, and then on the host.

A matrix on another device is multiplied there. A layer on the host comes over each time that it runs. So the
same kernels do all the arithmetic, and the numbers are those of a model that fits.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from graphparity.workers.serve import heartbeat
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import HOST, with_index
from graphparity_modes.machine.group import is_joined
from graphparity_modes.machine.memory import free_bytes, idle_neighbours
from graphparity_modes.models.checkpoint import taken
from graphparity_modes.models.layers import decoder_layers, kernel_packages

# The shares of free memory that weights may take: of a device that holds them all, of one that does a larger
# model's work, and of its neighbours, where the oracle widens a layer.
WHOLE_SHARE, WORKING_SHARE, NEIGHBOUR_SHARE = 0.9, 0.5, 0.85
_STOCK = ("torch.", "transformers.models.", "transformers.pytorch_utils", "graphparity_modes.quantization")


@dataclass
class Spread:
    device: torch.device
    homes: dict[nn.Module, torch.device]  # of the layers that lie elsewhere
    # If it is a dict, the last layer that came from the host stays until another does.
    visitor: dict[nn.Module, dict[int, Tensor]] | None = None
    _leaving: list[ExitStack] = field(default_factory=list)

    def before(self, layer: nn.Module, *hook_arguments: Any) -> None:
        self._leaving.append(undo := ExitStack())
        if self.homes[layer] != HOST and _is_stock(layer):
            undo.enter_context(_WhereWeightsLie(self.device))
            return
        if self.visitor is not None and layer not in self.visitor:
            self.visitor.clear()
        brought = {} if self.visitor is None else self.visitor.setdefault(layer, {})
        for owner, name, weight in _weights(layer, recurse=True):
            if id(weight) not in brought:
                brought[id(weight)] = nn.Parameter(weight.to(self.device), requires_grad=False)
            undo.callback(setattr, owner, name, weight)
            setattr(owner, name, brought[id(weight)])

    def after(self, *hook_arguments: Any) -> None:
        self._leaving.pop().close()


class _WhereWeightsLie(private.DispatchMode):
    """An op that meets a weight on another device runs there, and its result comes back."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = private.flatten((args, kwargs := kwargs or {}))[0]
        places = [each.device for each in leaves if isinstance(each, Tensor) and not each.is_cpu]
        if len(set(places)) < 2:
            return func(*args, **kwargs)
        writes = bool(private.written_parameters(func))
        place = places[0] if writes else next(each for each in places if each != self._device)
        args, kwargs = _moved((args, kwargs), place)
        return func(*args, **kwargs) if writes else _moved(func(*args, **kwargs), self._device)


def _moved(values: Any, place: torch.device) -> Any:
    leaves, structure = private.flatten(values)
    moved = (each.to(place) if isinstance(each, Tensor) and not each.is_cpu else each for each in leaves)
    return private.unflatten(moved, structure)


def _is_stock(layer: nn.Module) -> bool:
    """Other code may hand a matrix's address to a kernel, which cannot read another device."""
    holders = (module for module in layer.modules() if any(each.ndim > 1 for each in module.parameters()))
    sources = [getattr(module.forward, "__module__", "") for module in holders]
    return all(each.startswith(_STOCK) for each in sources) and not kernel_packages()


def place(model: Any, device: torch.device) -> Any:
    if device.type == HOST.type:
        return model.to(device)
    free = free_bytes(device := with_index(device))
    if free is None or size_of(model) <= WHOLE_SHARE * free:
        _settle(model, lambda weight: device, only_put_off=True)
        return model.to(device)
    neighbours = () if is_joined() else idle_neighbours(device)
    return spread(model, device, WORKING_SHARE * free, ((x, NEIGHBOUR_SHARE * own) for x, own in neighbours))


def spread(
    model: Any, device: torch.device, room: float, others: Iterable[tuple[torch.device, float]]
) -> Any:
    """Fill each device's room, in bytes, with whole layers. Those that are left stay on the host."""
    layers, others = list(decoder_layers(model).values()), iter(others)
    home, room = device, room - size_of(model) + sum(map(size_of, layers))
    model.spread = record = Spread(device, {})
    for layer in layers:
        while room < size_of(layer):
            home, room = next(others, (HOST, float("inf")))
        room -= size_of(layer)
        if home != device:
            record.homes[layer] = home
            layer.register_forward_pre_hook(record.before)
            layer.register_forward_hook(record.after, prepend=True, always_call=True)
    homes = {id(x): home for layer, home in record.homes.items() for x in layer.parameters() if x.ndim > 1}
    _settle(model, lambda weight: homes.get(id(weight), device))
    for owner in model.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))
    return model


def _settle(model: Any, home_of: Callable[[Tensor], torch.device], only_put_off: bool = False) -> None:
    """Each weight goes straight from its file to its home, and is cast on the way."""
    moved: dict[int, Tensor] = {}
    for owner, name, weight in _weights(model, recurse=True):
        if not only_put_off or hasattr(weight, "put_off_dtype"):
            heartbeat()
            if id(weight) not in moved:  # tied weights stay tied
                moved[id(weight)] = nn.Parameter(taken(weight, weight, home_of(weight)), requires_grad=False)
            setattr(owner, name, moved[id(weight)])


def spread_of(model: Any) -> Spread | None:
    return next(
        (x for module in model.modules() if isinstance(x := vars(module).get("spread"), Spread)), None
    )


def waiting_places(model: Any) -> Sequence[str]:
    """The devices on which a spread model's other layers lie."""
    return sorted({str(home) for home in record.homes.values()}) if (record := spread_of(model)) else ()


def change_while_running(module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """Give the module changed copies of its weights for the length of each call."""
    stored: list[list[tuple[nn.Module, str, Tensor]]] = []

    def before(module: nn.Module, *hook_arguments: Any) -> None:
        stored.append(_weights(module, recurse))
        for owner, name, weight in stored[-1]:
            setattr(owner, name, nn.Parameter(change(weight), requires_grad=False))

    def after(*hook_arguments: Any) -> None:
        for owner, name, weight in stored.pop():
            setattr(owner, name, weight)

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after, prepend=True, always_call=True)  # the last change is undone first


def _weights(module: nn.Module, recurse: bool) -> list[tuple[nn.Module, str, Tensor]]:
    owners = module.modules() if recurse else [module]
    return [(owner, *named) for owner in owners for named in owner.named_parameters(recurse=False)]


def size_of(module: nn.Module) -> int:
    return sum(map(_bytes_of, module.parameters()))


def _bytes_of(weight: Any) -> int:
    if hasattr(weight, "__tensor_flatten__"):  # a quantized weight claims the dtype that it stands for
        return sum(_bytes_of(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
    return int(weight.numel() * getattr(weight, "put_off_dtype", weight.dtype).itemsize)
