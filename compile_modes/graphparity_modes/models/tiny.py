"""`tiny:ARCH`: a real transformers class, built small, offline, with seeded weights."""

import re
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from graphparity.base.errors import UsageError, first_line, unknown
from graphparity_modes.models.tiny_config import LAYERS, tiny_config
from graphparity_modes.models.tiny_weights import fill_weights

TINY_PREFIX = "tiny:"
_MAX_WEIGHTS = 20_000_000


def build_tiny(name: str) -> Any:
    """`tiny:llama`, or `tiny:llama,layers=2,seed=1`. Fewer layers of one seed make a related draft model."""
    architecture, *settings = name.removeprefix(TINY_PREFIX).split(",")
    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        close = unknown("tiny model", architecture, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        fallback = f"unknown tiny model {architecture!r}; name a transformers model type, as in tiny:llama"
        raise close if "did you mean" in str(close) else UsageError(fallback)
    options = {"layers": LAYERS, "seed": 0}
    for setting in settings:
        if not (match := re.fullmatch(r"(layers|seed)=(\d{1,9})", setting.strip())):
            raise UsageError(f"unknown setting {setting!r} in {name}; write layers=N or seed=N")
        options[match[1]] = int(match[2])
    if not 1 <= options["layers"] <= 64:
        raise UsageError(f"{name}: layers must be from 1 to 64")
    try:
        config = tiny_config(architecture, options["layers"])
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > _MAX_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except Exception as error:
        raise UsageError(
            f"{architecture} cannot be built small ({first_line(error)}); use package.module:factory"
        ) from None
    fill_weights(model, options["seed"])
    return model
