"""Which kernels transformers has put into a model by itself."""

from importlib.util import find_spec
from typing import Any

from graphparity_modes.models.layers import unwrapped

# transformers calls these wherever they are installed and know the device.
_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


def drop_hub_kernels(model: Any) -> None:
    if getattr(inner := unwrapped(model), "use_kernels", False) and hasattr(inner, "reset_kernels"):
        inner.reset_kernels()


def kernel_provenance(model: Any) -> dict[str, Any]:
    inner = unwrapped(model)
    replaced = {
        layer.kernel_layer_name
        for layer in (inner.modules() if getattr(inner, "use_kernels", False) else ())
        if hasattr(layer, "kernel_layer_name")
        and getattr(layer.forward, "__func__", None) is not type(layer).forward
    }
    has_experts = any(hasattr(module, "experts") for module in inner.modules())
    found = {
        "hub_kernels": sorted(replaced),
        "kernel_packages": [name for name in _PACKAGES if find_spec(name)],
        "experts": has_experts and getattr(getattr(inner, "config", None), "_experts_implementation", None),
    }
    return {name: value for name, value in found.items() if value}
