"""The kinds of quantization, how each is applied to a model's linear layers, and how it is undone."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graphparity.errors import Unavailable, UsageError, first_line, unknown
from graphparity_modes.machine.devices import multiplies_float8
from graphparity_modes.models.layers import output_head

INT4_GROUP = 32
_READ_DIRECTLY = ".dt_proj"  # Mamba multiplies by this layer's weight without calling the layer


# torchao's own Inductor settings would turn TF32 on, and tune kernels that the mode did not ask for.
_UNTUNED = {"set_inductor_config": False, "version": 2}
_ALIASES = {"w8a16": "int8", "w8a8": "int8-dynamic", "w4a16": "int4", "fp8": "float8-dynamic"}


@dataclass(frozen=True)
class Scheme:
    name: str
    configure: Callable[[Any], Any]  # from torchao.quantization to one of its configs
    dynamic: bool = False  # activations are rounded too, so a last bit can move a whole step
    group: int = 1  # input columns that share a scale


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", lambda ao: ao.Int8WeightOnlyConfig(**_UNTUNED)),
        Scheme("int8-dynamic", lambda ao: ao.Int8DynamicActivationInt8WeightConfig(**_UNTUNED), dynamic=True),
        Scheme(
            "int4",
            lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(INT4_GROUP)),  # type: ignore[attr-defined]
            group=INT4_GROUP,
        ),
        Scheme("float8", lambda ao: ao.Float8WeightOnlyConfig(**_UNTUNED)),
        Scheme(
            "float8-dynamic",
            lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), **_UNTUNED),
            dynamic=True,
        ),
    )
}


def find_scheme(name: str) -> Scheme:
    spelt = name.lower().replace("_", "-").removesuffix("-weight-only")
    if (spelt := _ALIASES.get(spelt, spelt)) not in SCHEMES:
        raise unknown("quantization", name, SCHEMES)
    return SCHEMES[spelt]


def require_scheme(name: str, device: str) -> Scheme:
    scheme = find_scheme(name)
    if find_spec("torchao") is None:
        raise Unavailable("quantization needs torchao; install graphparity[quantization]")
    if scheme.name == "float8-dynamic" and not multiplies_float8(torch.device(device)):
        raise Unavailable(
            f"{name} needs a CUDA device of capability 8.9 or later; float8 (weights only) runs anywhere"
        )
    return scheme


def import_torchao() -> Any:
    """Import torchao quietly: its warnings about optional kernels would bury a worker's real error."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_module("torchao.quantization")
    except (ImportError, AttributeError) as error:
        raise Unavailable(
            f"torchao does not load beside torch {torch.__version__} ({first_line(error)}); upgrade it"
        ) from None
    finally:
        logging.disable(disabled)


def quantize(model: Any, scheme: Scheme) -> dict[str, Any]:
    """Quantize every linear layer but the head, as engines do. Returns what was done, as evidence."""
    ao = import_torchao()
    _make_linears_plain(model)
    head = output_head(model)

    def is_chosen(module: nn.Module, name: str) -> bool:
        if module is head or name.endswith(_READ_DIRECTLY):
            return False
        return isinstance(module, nn.Linear) and module.in_features % scheme.group == 0

    if any(quantized_layers(model)) or getattr(getattr(model, "config", None), "quantization_config", None):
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
        self.stored, self.bias = layer.weight, layer.bias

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
