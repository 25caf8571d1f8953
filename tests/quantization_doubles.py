"""Patches that break, or leave alone, a quantized model."""

import torch

from graphparity_modes.quantization import quantized_layers


def stretch_one_scale(model):
    _, layer = next(quantized_layers(model))
    layer.weight.scale.mul_(1.002)


def double_one_scale(model):
    _, layer = list(quantized_layers(model))[-1]
    layer.weight.scale.mul_(2)


def reorder_the_norm(model):
    """The same mathematics with other rounding, as any fused kernel has."""
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            module.forward = lambda x, m=module: (
                x * m.weight / (x.square().mean(-1, keepdim=True) + m.variance_epsilon).sqrt()
            )


class _Coded(torch.nn.Module):
    def __init__(self, linear, gain):
        super().__init__()
        scales = linear.weight.abs().amax(1, keepdim=True) / 7
        self.register_buffer("codes", (linear.weight / scales).round().to(torch.int8))
        self.register_buffer("scales", scales * gain)

    def forward(self, x):
        return x @ (self.codes * self.scales).T


def as_int4(model, gain=1.0):
    for layer in model.model.layers:
        layer.mlp.up_proj = _Coded(layer.mlp.up_proj, gain)


def as_int4_again(model):
    as_int4(model)


def as_int4_with_a_wrong_scale(model):
    as_int4(model, 1.002)


def to_int8(model, deviations=None):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight
            top = (
                deviations * weight.std(1, keepdim=True) if deviations else weight.abs().amax(1, keepdim=True)
            )
            step = (top / 127).clamp(min=1e-9)
            weight.copy_((weight / step).round().clamp(-127, 127) * step)


def to_int8_by_deviation(model):
    """Uniform weights lie within two deviations. A constant row has none."""
    to_int8(model, deviations=2.5)
