"""The plain model at a precision that a candidate declares. Its distance from the oracle is that noise."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graphparity.base.precisions import QUANTIZED, Quantized
from graphparity_modes.models.layers import kept_in_float32
from graphparity_modes.oracle.alterations import holding

_TINY = torch.finfo(torch.float32).tiny


@contextmanager
def rounded_to(model: Any, precision: str | None, seed: int) -> Iterator[None]:
    """Each seed rounds the weights of a quantized model in another way, as another quantizer would."""
    weights = {
        name: each
        for name, each in model.named_parameters()
        if type(each) is nn.Parameter and each.is_floating_point()
    }
    with ExitStack() as undo:
        if scheme := QUANTIZED.get(precision or ""):
            generator = torch.Generator().manual_seed(seed)
            transposed = {id(layer.weight) for layer in model.modules() if isinstance(layer, Conv1D)}
            for weight in (each for each in weights.values() if each.ndim > 1):
                rows = weight.transpose(0, int(id(weight) in transposed))
                values = _rounded(rows, scheme, scheme.weight_bits, generator)
                undo.enter_context(holding(weight, values.transpose(0, int(id(weight) in transposed))))
            for layer in model.modules() if scheme.activation_bits else ():
                if isinstance(layer, nn.Linear | Conv1D):
                    undo.enter_context(layer.register_forward_pre_hook(partial(_round_input, scheme)))
        elif precision:
            kept = kept_in_float32(model, dtype := getattr(torch, precision))
            for name in weights.keys() - kept:
                undo.enter_context(holding(weights[name], weights[name].to(dtype)))
        yield


def _round_input(scheme: Quantized, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return _rounded(arguments[0], scheme, scheme.activation_bits or 0), *arguments[1:]


def _rounded(
    values: Tensor, scheme: Quantized, bits: int, generator: torch.Generator | None = None
) -> Tensor:
    width = values.shape[-1]
    groups = values.float().unflatten(
        -1, (-1, scheme.group if scheme.group and not width % scheme.group else width)
    )
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=_TINY)
    shape = largest.shape if scheme.floats else groups.shape
    dither = 0 if generator is None else torch.rand(shape, generator=generator).to(groups.device) - 0.5
    if scheme.floats:
        scale = largest / torch.finfo(torch.float8_e4m3fn).max * 2 ** (dither + 0.5)
        rounded = (groups / scale).to(torch.float8_e4m3fn).float() * scale
    else:
        scale = largest / max(2 ** (bits - 1) - 1, 1.5)  # two bits hold four levels, and not three
        rounded = ((groups / scale + dither).round() - dither) * scale
    result: Tensor = rounded.flatten(-2).to(values.dtype)
    return result
