"""`mini:MODEL`: MODEL's own architecture, shrunk, with seeded weights. Only its config is read."""

from pathlib import Path
from typing import Any

import torch
import transformers

from graphparity.base.errors import UsageError, first_line
from graphparity_modes.models.byte_tokenizer import as_transformers
from graphparity_modes.models.checkpoint import load_config
from graphparity_modes.models.mini_config import shrunk
from graphparity_modes.models.tiny_weights import fill_weights

MINI_PREFIX = "mini:"
_MAX_WEIGHTS = 200_000_000


def mini_config(name: str, trust_remote_code: bool) -> Any:
    source = name.removeprefix(MINI_PREFIX)
    config = load_config(source, trust_remote_code).get_text_config(decoder=True)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise UsageError(
            f"transformers has no causal LM for the text model of {source} alone, so it cannot be shrunk; "
            "check the whole checkpoint"
        )
    try:
        small = shrunk(config, trust_remote_code)
        with torch.device("meta"):
            size = _built(small, trust_remote_code).num_parameters()
        if size > _MAX_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    except Exception as error:  # a config's own code may raise anything
        raise UsageError(
            f"{source} cannot be shrunk ({first_line(error)[:160]}); use package.module:factory"
        ) from None
    return small


def build_mini(name: str, trust_remote_code: bool) -> Any:
    model = _built(mini_config(name, trust_remote_code), trust_remote_code)
    fill_weights(model, seed=0)
    return model


def save_mini(source: str, folder: Path, trust_remote_code: bool) -> str:
    """Write it as a checkpoint, with a tokenizer that gives the same ids. Returns what it is, in words."""
    transformers.logging.disable_progress_bar()
    model = build_mini(source, trust_remote_code)
    try:
        model.save_pretrained(folder)
        as_transformers(model.config.vocab_size).save_pretrained(folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be written ({error.strerror}); name another folder") from None
    layers = model.config.num_hidden_layers
    return f"{type(model).__name__} with {layers} layers and {model.num_parameters():,} weights"


def _built(config: Any, trust_remote_code: bool) -> Any:
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
