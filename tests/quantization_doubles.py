"""Patches that break, or leave alone, a quantized model."""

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
