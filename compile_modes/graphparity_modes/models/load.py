"""Loads a model from a hub id, a folder, `tiny:ARCH`, `mini:MODEL` or `package.module:factory`."""

from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphparity.base.dotted import is_reference, resolve, resolve_function
from graphparity.base.registry import SEEDED_PREFIXES, TINY_PREFIX
from graphparity.case import Case
from graphparity.errors import UsageError
from graphparity.workers.serve import heartbeat_while_reading
from graphparity_modes.models.checkpoint import (
    auto_class,
    load_checkpoint,
    load_config,
    reading,
    tokenizer_of,
)
from graphparity_modes.models.decoder import require_decoder
from graphparity_modes.models.hub import ByteTokenizer
from graphparity_modes.models.layers import kept_in_float32, own_decoder, text_config
from graphparity_modes.models.mini import build_mini, mini_config
from graphparity_modes.models.placement import change_while_running, place
from graphparity_modes.models.tiny import build_tiny

_SCALES = "_scale_inv"


def is_seeded(name: str) -> bool:
    """Whether its weights are drawn here, and are the same everywhere."""
    return name.startswith(SEEDED_PREFIXES)


def is_factory(name: str) -> bool:
    return not is_seeded(name) and is_reference(name) and not Path(name).exists()


def load_model(
    name: str, dtype_name: str, device: torch.device, trust_remote_code: bool, round_all_weights: bool = False
) -> tuple[Any, Any]:
    model, tokenizer = read_model(
        name, dtype_name, trust_remote_code, round_all_weights, device.type != "cpu"
    )
    return place(model, device), tokenizer


def read_model(
    name: str, dtype_name: str, trust_remote_code: bool, round_all_weights: bool = False, mapped: bool = False
) -> tuple[Any, Any]:
    """The model, not yet on its device, and its tokenizer. A `mapped` one is cast as it goes there."""
    dtype = getattr(torch, dtype_name)
    if is_seeded(name) or is_factory(name):
        model, tokenizer = _built(name, trust_remote_code)
        if round_all_weights or name.startswith(TINY_PREFIX):  # goldens hold a tiny model's rounded values
            _cast_weights(model, dtype)
        if not round_all_weights:
            _cast_weights(model, dtype, kept_in_float32(model, dtype))
    else:
        with heartbeat_while_reading():
            model, tokenizer = load_checkpoint(name, dtype, trust_remote_code, mapped)
    return model.eval().requires_grad_(False), tokenizer or ByteTokenizer(text_config(model).vocab_size)


def _built(name: str, trust_remote_code: bool) -> tuple[Any, Any]:
    if name.startswith(TINY_PREFIX):
        return build_tiny(name), None
    return (build_mini(name, trust_remote_code), None) if is_seeded(name) else _from_factory(name)


def load_skeleton(name: str, trust_remote_code: bool) -> Any | None:
    """The model's modules and config, with no checkpoint read. None for a factory: it may read one."""
    if name.startswith(TINY_PREFIX):
        return build_tiny(name)
    if is_factory(name):
        resolve(name)
        return None
    config = (mini_config if is_seeded(name) else load_config)(name, trust_remote_code)
    with reading(name), torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


def load_outline(case: Case) -> tuple[Any, Any]:
    """The model and its tokenizer, for their sizes and ids. A checkpoint's weights are not read."""
    if is_factory(case.model):
        return read_model(case.model, case.dtype, case.trust_remote_code)
    model: Any = load_skeleton(case.model, case.trust_remote_code)
    tokenizer = None if is_seeded(case.model) else tokenizer_of(case.model, case.trust_remote_code)
    return model, tokenizer or ByteTokenizer(text_config(model).vocab_size)


def _cast_weights(model: Any, dtype: torch.dtype, kept: Container[str] = ()) -> None:
    """Cast only what a checkpoint stores. `model.to(dtype)` would also round the rotary frequencies."""
    stored, own = model.state_dict().keys(), own_decoder(model) is not None  # whose code expects `to`
    scaled = scaled_names(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (own or name in stored) and tensor.is_floating_point() and name not in scaled:
            tensor.data = tensor.data.to(torch.float32 if name in kept else dtype)


def _from_factory(name: str) -> tuple[Any, Any]:
    factory = resolve_function(name)
    torch.manual_seed(0)  # every side must get the same weights from a factory that draws them
    made = None if isinstance(factory, torch.nn.Module) else factory()
    model, tokenizer = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"{name} must be a function that returns a transformers model or a decoder of your own, "
            "or (model, tokenizer)"
        )
    if (decoder := own_decoder(model)) is not None:
        require_decoder(name, decoder)
    elif not hasattr(getattr(model, "config", None), "get_text_config"):
        require_decoder(name, model)
    elif tokenizer is None and (source := getattr(model.config, "name_or_path", "")):
        tokenizer = tokenizer_of(source, trust_remote_code=False)
    return model, tokenizer


def scaled_names(model: Any) -> set[str]:
    """The names of these weights and of their scales."""
    return {f"{path}.{name}{end}" for path, _, name in _scaled(model) for end in ("", _SCALES)}


def apply_scales(model: Any, dtype: torch.dtype, at_once: bool) -> None:
    """Put each weight's values in its place, or do so for each call. FP8 layers then multiply plainly."""

    def values(layer: Any, name: str, weight: Tensor) -> Tensor:
        if weight is not getattr(layer, name):
            return weight
        scales: Tensor = getattr(layer, name + _SCALES).to(weight.device, dtype)
        for dimension, block in zip((-2, -1), layer.block_size or (), strict=False):
            scales = scales.repeat_interleave(block, dimension).narrow(dimension, 0, weight.shape[dimension])
        return torch.mul(weight.to(dtype), scales)

    for _, layer, name in list(_scaled(model)):
        if at_once:
            setattr(layer, name, nn.Parameter(values(layer, name, getattr(layer, name)), requires_grad=False))
        else:
            change_while_running(layer, partial(values, layer, name), recurse=False)


def _scaled(model: Any) -> Iterator[tuple[str, Any, str]]:
    for path, layer in model.named_modules():
        for name, weight in layer.named_parameters(recurse=False):
            if weight.dtype is torch.float8_e4m3fn and hasattr(layer, name + _SCALES):
                yield path, layer, name
