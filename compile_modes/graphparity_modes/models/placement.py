"""Puts a model on its device. Layers that do not fit wait on other devices, and come over as each runs.

All arithmetic is then still done on the one device, so the numbers are those of a model that fits.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphparity_modes.machine.group import is_joined
from graphparity_modes.machine.memory import free_bytes
from graphparity_modes.models.layers import decoder_layers

# The shares of a device's free memory that weights may take.
_FULL, _BESIDE_THE_WORK = 0.9, 0.5
_HOST = torch.device("cpu")


def place(model: Any, device: torch.device) -> Any:
    free = None if device.type == "cpu" else free_bytes(device)
    if free is None or _size(model) <= _FULL * free:
        return model.to(device)
    backend = getattr(torch, device.type)
    own = backend.current_device() if device.index is None else device.index
    others = [torch.device(device.type, at) for at in range(backend.device_count()) if at != own]
    rooms = {other: _FULL * (free_bytes(other) or 0) for other in others if not is_joined()}
    return spread(model, device, {device: _BESIDE_THE_WORK * free, **rooms})


def spread(model: Any, device: torch.device, rooms: Mapping[torch.device, float]) -> Any:
    """Fill each device's room, in bytes, with whole layers. Those that are left stay on the host."""
    layers = list(decoder_layers(model).values())
    left, homes = dict(rooms), dict[int, torch.device]()
    left[device] -= _size(model) - sum(map(_size, layers))
    for layer in layers:
        home = next((each for each, room in left.items() if room >= _size(layer)), _HOST)
        left[home] = left.get(home, 0) - _size(layer)
        if home != device:
            homes |= {id(weight): home for weight in layer.parameters()}
            change_while_running(layer, lambda weight: weight.to(device))
    moved: dict[int, Tensor] = {}
    for owner, name, weight in _weights(model, recurse=True):
        if id(weight) not in moved:  # tied weights stay tied
            moved[id(weight)] = nn.Parameter(weight.to(homes.get(id(weight), device)), requires_grad=False)
        setattr(owner, name, moved[id(weight)])
    for owner in model.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))
    model.layers_wait_on = sorted({str(home) for home in homes.values()})
    return model


def waiting_places(model: Any) -> Sequence[str]:
    """The devices on which a spread model's other layers wait."""
    return next((vars(m)["layers_wait_on"] for m in model.modules() if "layers_wait_on" in vars(m)), ())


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


def _size(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())
