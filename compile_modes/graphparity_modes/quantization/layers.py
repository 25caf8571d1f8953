"""Quantizes a model's linear layers, and undoes that for the oracle."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graphparity.base.errors import UsageError
from graphparity_modes.quantization.schemes import Scheme, import_torchao

_READ_DIRECTLY = ".dt_proj"  # Mamba multiplies by this layer's weight without calling the layer


def quantize(model: Any, scheme: Scheme) -> dict[str, Any]:
    """Quantize every linear layer but the head, as engines do. Returns what was done, as evidence."""
    ao = import_torchao()
    _make_linears_plain(model)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None

    def is_chosen(module: nn.Module, name: str) -> bool:
        if module is head or name.endswith(_READ_DIRECTLY):
            return False
        return isinstance(module, nn.Linear) and module.in_features % scheme.group == 0

    if any(quantized_layers(model)) or getattr(model.config, "quantization_config", None):
        raise UsageError(f"the model is quantized already, so {scheme.name} cannot be applied; leave it out")
    ao.quantize_(model, scheme.configure(ao), is_chosen)
    weights = [layer.weight for _, layer in quantized_layers(model)]
    if not weights:
        raise UsageError(f"{scheme.name} found no linear layer to quantize in this model; leave it out")
    share = sum(weight.numel() for weight in weights) / sum(weight.numel() for weight in model.parameters())
    return {"scheme": scheme.name, "layers": len(weights), "share_of_weights": round(share, 2)}


def is_quantized(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.")


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and is_quantized(module.weight):
            yield name, module


def dequantize(model: nn.Module, dtype: torch.dtype, at_once: bool) -> None:
    """Replace quantized weights with their float values, so that no torchao kernel runs."""
    for name, layer in list(quantized_layers(model)):
        if at_once:
            layer.weight = nn.Parameter(_values(layer.weight, dtype), requires_grad=False)
        else:
            model.set_submodule(name, _DequantizedWhileRunning(layer))


class _DequantizedWhileRunning(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.stored, self.bias = layer.weight.detach(), layer.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, _values(self.stored, hidden.dtype), self.bias)


def _values(weight: Any, dtype: torch.dtype) -> Tensor:
    # int4 cannot be asked for a dtype; its kernel multiplies by these very values.
    widens = "output_dtype" in inspect.signature(weight.dequantize).parameters
    values: Tensor = weight.dequantize(torch.float32) if widens else weight.dequantize()
    return values.to(dtype)


def _make_linears_plain(model: nn.Module) -> None:
    """Convert to nn.Linear: torchao would skip GPT-2's transposed layers, and crash in Falcon's."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            weight = nn.Parameter(module.weight.t().contiguous(), requires_grad=False)
        elif type(module).__name__ == "FalconLinear":
            weight = module.weight
        else:
            continue
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight, layer.bias = weight, module.bias
        model.set_submodule(name, layer)
