"""Finds a model's parts, whatever it calls them: its config, layers, kernels and float32 tensors."""

import inspect
import re
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers import masking_utils

from graphparity.errors import UsageError
from graphparity_modes.models.decoder import is_decoder

# transformers calls these wherever they are installed and know the device.
_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


def unwrapped(model: Any) -> Any:
    """The outermost transformers model or decoder. A patch may return a wrapper, as torch.compile does."""
    known = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel) or is_decoder(m))
    return next(known, model)


def own_decoder(model: Any) -> Any | None:
    return inner if is_decoder(inner := unwrapped(model)) else None


def require_transformers(model: Any, what: str) -> None:
    if own_decoder(model) is not None:
        raise UsageError(
            f"{what} needs a transformers model, and this is a decoder of your own; leave it out"
        )


def text_config(model: Any) -> Any:
    """The config of its text path. A decoder of one's own gets one with no layers for us to cache."""
    if (decoder := own_decoder(model)) is None:
        return model.config.get_text_config(decoder=True)
    return transformers.PretrainedConfig(
        vocab_size=decoder.vocabulary, max_position_embeddings=decoder.context, num_hidden_layers=0
    )


def input_embeddings(model: Any) -> Any:
    """The module in which a nudge of the rounding starts."""
    if (decoder := own_decoder(model)) is None:
        return model.get_input_embeddings()
    tables = [module for module in decoder.modules() if isinstance(module, torch.nn.Embedding)]
    linears = [module for module in decoder.modules() if isinstance(module, torch.nn.Linear)]
    tokens = [table for table in tables if table.num_embeddings >= decoder.vocabulary]
    return next(iter([*tokens, *linears]), torch.nn.Identity())


def output_head(model: Any) -> Any | None:
    if (decoder := own_decoder(model)) is None:
        return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    heads = [m for m in decoder.modules() if getattr(m, "out_features", None) == decoder.vocabulary]
    return heads[-1] if heads else None


def decoder_layers(model: Any) -> dict[str, torch.nn.Module]:
    """The decoder layers by dotted name: the members of the ModuleList that holds the most weights."""
    stacks = [
        (name, stack) for name, stack in model.named_modules() if isinstance(stack, torch.nn.ModuleList)
    ]
    if hasattr(getattr(model, "config", None), "vision_config"):  # whose tower may outweigh the text's
        of_text = set(model.get_decoder().modules())
        stacks = [(name, stack) for name, stack in stacks if stack in of_text]
    name, stack = max(
        stacks, key=lambda found: sum(w.numel() for w in found[1].parameters()), default=("", [])
    )
    return {f"{name}.{index}": layer for index, layer in enumerate(stack)}


def drop_hub_kernels(model: Any) -> None:
    if getattr(inner := unwrapped(model), "use_kernels", False) and hasattr(inner, "reset_kernels"):
        inner.reset_kernels()


@cache
def kernel_packages() -> list[str]:
    return [name for name in _PACKAGES if find_spec(name)]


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
        "kernel_packages": kernel_packages(),
        "experts": has_experts and getattr(getattr(inner, "config", None), "_experts_implementation", None),
    }
    return {name: value for name, value in found.items() if value}


def kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """Their names, matched as `from_pretrained` matches them: each pattern anywhere in the name."""
    declaring = unwrapped(model)
    globs = list(getattr(declaring, "_keep_in_fp32_modules_strict", None) or ())
    if dtype is torch.float16:  # these only guard against its narrow range
        globs += getattr(declaring, "_keep_in_fp32_modules", None) or ()
    patterns = [re.compile(glob.replace("*", ".*")) for glob in globs]
    return {name for name in model.state_dict() if any(pattern.search(name) for pattern in patterns)}


def make_eager_mask_capturable() -> None:
    """Replace transformers' eager mask if it copies a zero from the host at each step, as 5.17's does."""
    theirs = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"]
    if theirs is masking_utils.eager_mask and "tensor" in inspect.unwrap(theirs).__code__.co_names:
        masking_utils.AttentionMaskInterface.register("eager", eager_mask)


def eager_mask(dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor | None:
    visible = masking_utils.sdpa_mask(**{**options, "allow_is_causal_skip": False})
    if visible is None:
        return None
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def for_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that belongs to one pass, where several take turns on one model."""
    own = threading.get_ident()
    return lambda *arguments: hook(*arguments) if threading.get_ident() == own else None
