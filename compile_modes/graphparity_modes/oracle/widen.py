"""Run a model at higher precision than its weights are stored in."""

from typing import Any

import torch

from graphparity_modes.machine.memory import free_bytes
from graphparity_modes.models.layers import own_decoder
from graphparity_modes.models.placement import change_while_running
from graphparity_modes.models.scaled import apply_scales
from graphparity_modes.quantization.schemes import dequantize


def widen(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Cast the weights to `dtype`: all at once if memory allows, or else each module while it runs."""
    if hasattr(model, "set_experts_implementation") and any("experts" in n for n, _ in model.named_modules()):
        model.set_experts_implementation("eager")  # the grouped kernels have no float64
    free = free_bytes(device)
    fits = free is None or 2 * dtype.itemsize * sum(weight.numel() for weight in model.parameters()) < free
    fits |= own_decoder(model) is not None  # which gives its cache the dtype of its weights
    apply_scales(model, dtype if fits else torch.float32)
    dequantize(model, dtype, at_once=fits)
    if fits:
        for tensor in (*model.parameters(), *model.buffers()):
            _widen_tensor(tensor, dtype)
    else:
        widen_layer_by_layer(model, dtype)


def widen_layer_by_layer(model: Any, dtype: torch.dtype) -> None:
    def wide(weight: torch.Tensor) -> torch.Tensor:
        return weight.to(dtype) if weight.is_floating_point() else weight

    for buffer in model.buffers():
        _widen_tensor(buffer, dtype)
    # A whole layer at a time, since a module may read its children's weights without calling them.
    layers = [layer for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for layer in stack]
    inside = {module for layer in layers for module in layer.modules()}
    for module in model.modules():
        if module in layers or module not in inside:
            change_while_running(module, wide, recurse=module in layers)


def _widen_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.is_floating_point():
        tensor.data = tensor.data.to(dtype)
