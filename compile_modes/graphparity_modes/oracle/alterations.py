"""What the oracle does to its model: higher precision, a nudge of the rounding, or a likely error."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graphparity.stats.constants import LIKELY_ERRORS, NUDGED_ONE_IN
from graphparity_modes.machine.memory import free_bytes
from graphparity_modes.models.layers import input_embeddings, own_decoder
from graphparity_modes.models.load import apply_scales
from graphparity_modes.models.placement import change_while_running, spread_of
from graphparity_modes.quantization import dequantize, is_quantized

_SCALES = ("scaling", "inv_norm_factor")
ACTIVATIONS = ("act_fn", "act", "activation_fn", "activation", "gelu_impl")

Edits = Iterator[AbstractContextManager[Any]]  # each is undone on leaving


def widen(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Cast the weights to `dtype`: all at once if memory allows, or else each module while it runs."""
    if hasattr(model, "set_experts_implementation") and any("experts" in n for n, _ in model.named_modules()):
        model.set_experts_implementation("eager")  # the grouped kernels have no float64
    fits = widens_at_once(sum(each.numel() for each in model.parameters()), dtype, free_bytes(device))
    fits &= spread_of(model) is None
    fits |= own_decoder(model) is not None  # which gives its cache the dtype of its weights
    apply_scales(model, dtype, at_once=fits)
    dequantize(model, dtype, at_once=fits)
    if fits:
        for tensor in (*model.parameters(), *model.buffers()):
            _widen_tensor(tensor, dtype)
    else:
        widen_layer_by_layer(model, dtype)


def widens_at_once(weight_count: int, dtype: torch.dtype, free: int | None) -> bool:
    return free is None or 2 * dtype.itemsize * weight_count < free


def widen_layer_by_layer(model: Any, dtype: torch.dtype) -> None:
    def wide(weight: torch.Tensor) -> torch.Tensor:
        return weight.to(dtype) if weight.is_floating_point() and not is_quantized(weight) else weight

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


@contextmanager
def nudged(model: Any, seed: int) -> Iterator[None]:
    """Move some of the embeddings' values by half precision's last bit. All later rounding then differs."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(module: Any, arguments: Any, embedded: Tensor) -> Tensor:
        draws = torch.randint(2 * NUDGED_ONE_IN, embedded.shape, generator=generator).to(embedded.device)
        signs = (draws == 0).float() - (draws == 1).float()
        # float32's own last bit would seldom carry a quantized activation over an edge.
        bit = max(torch.finfo(embedded.dtype).eps, torch.finfo(torch.float16).eps)
        return (embedded.float() * (1 + 0.75 * bit * signs)).to(embedded.dtype)

    on_cpu = all(weight.is_cpu for weight in model.parameters())
    with ExitStack() as undo:
        undo.enter_context(input_embeddings(model).register_forward_hook(nudge))
        for layer in model.modules():
            stock = type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer)
            if stock and type(layer.weight) is nn.Parameter and on_cpu:
                undo.enter_context(mock.patch.object(layer, "forward", partial(_through_float32, layer)))
        yield


def _through_float32(layer: Any, values: Tensor) -> Tensor:
    """What a half-precision matmul gives, and several times sooner on a CPU that has no unit for it."""
    weight = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
    bias = None if layer.bias is None else layer.bias.float()
    return nn.functional.linear(values.float(), weight.float(), bias).to(values.dtype)


@contextmanager
def with_error(model: Any, name: str, dtype: torch.dtype) -> Iterator[bool]:
    """Give the model one likely error. Yields whether it has a place for it. `dtype` is the reference's."""
    with ExitStack() as undo:
        edits = [undo.enter_context(edit) for edit in MAKERS[name](model, LIKELY_ERRORS[name].size, dtype)]
        yield bool(edits)


def _attention_scale(model: Any, size: float, dtype: torch.dtype) -> Edits:
    for module in model.modules():
        for name in _SCALES if "Att" in type(module).__name__ else ():  # an adapter has a `scaling` too
            if isinstance(value := vars(module).get(name), float):
                yield mock.patch.dict(vars(module), {name: value * (1 + size)})


def _activation_slope(model: Any, size: float, dtype: torch.dtype) -> Edits:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in ACTIVATIONS:
            yield module.register_forward_pre_hook(lambda _, args: (args[0] * (1 + size), *args[1:]))


def _rope_base(model: Any, size: float, dtype: torch.dtype) -> Edits:
    return rotary_edits(
        model, lambda each: each / (1 + size) ** (torch.arange(len(each)).to(each) / len(each))
    )


def _rotary_rounded(model: Any, size: float, dtype: torch.dtype) -> Edits:
    return rotary_edits(model, lambda frequencies: frequencies.to(dtype).to(frequencies.dtype))


def rotary_edits(model: Any, change: Callable[[Tensor], Tensor]) -> Edits:
    for name, frequencies in model.named_buffers():
        if name.endswith("inv_freq") and not torch.equal(changed := change(frequencies), frequencies):
            yield holding(frequencies, changed)


@contextmanager
def holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    own, tensor.data = tensor.data, values
    try:
        yield
    finally:
        tensor.data = own


MAKERS: dict[str, Callable[[Any, float, torch.dtype], Edits]] = {
    "attention scale": _attention_scale,
    "RoPE base": _rope_base,
    "activation slope": _activation_slope,
    "rounded rotary frequencies": _rotary_rounded,
}
