"""The kinds of quantization, and whether this machine has them."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from graphparity.base.errors import Unavailable, first_line, unknown

INT4_GROUP = 32
_FLOAT8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class Scheme:
    name: str
    configure: Callable[[Any], Any]  # from torchao.quantization to one of its configs
    dynamic: bool = False  # activations are rounded too, so a last bit can move a whole step
    group: int = 1  # input columns that share a scale


# torchao's own Inductor settings would turn TF32 on, and tune kernels that the mode did not ask for.
_UNTUNED = {"set_inductor_config": False, "version": 2}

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
_ALIASES = {"w8a16": "int8", "w8a8": "int8-dynamic", "w4a16": "int4", "fp8": "float8-dynamic"}


def find_scheme(name: str) -> Scheme:
    spelt = name.lower().replace("_", "-").removesuffix("-weight-only")
    if (spelt := _ALIASES.get(spelt, spelt)) not in SCHEMES:
        raise unknown("quantization", name, SCHEMES)
    return SCHEMES[spelt]


def require_scheme(name: str, device: str) -> Scheme:
    scheme = find_scheme(name)
    if find_spec("torchao") is None:
        raise Unavailable("quantization needs torchao; install graphparity[quantization]")
    if scheme.name == "float8-dynamic" and not _multiplies_float8(torch.device(device)):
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


def _multiplies_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FLOAT8_CAPABILITY
