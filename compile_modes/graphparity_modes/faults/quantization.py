"""Faults in quantized kernels."""

from graphparity_modes.faults.injection import Injection
from graphparity_modes.faults.library import fault
from graphparity_modes.quantization.layers import quantized_layers


@fault("wrong or imprecise fusion", sizes=(0.001, 0.01, 0.1, 0.3, 1.0), size_format="{:.1%}")
def wrong_quantization_scale(injection: Injection) -> None:
    """One quantized matmul's weight scales are too large."""
    quantized = [layer for _, layer in quantized_layers(injection.model)]
    if injection.fire(layer := injection.pick(0.5, lambda module: module in quantized)):
        layer.weight.scale.mul_(1 + injection.size)
