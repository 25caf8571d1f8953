"""The tensors that a model keeps in float32 when it is loaded in half precision, such as a router's bias."""

import re
from typing import Any

import torch

from graphparity_modes.models.layers import unwrapped


def kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """Their names, matched as `from_pretrained` matches them: each pattern anywhere in the name."""
    declaring = unwrapped(model)
    globs = list(getattr(declaring, "_keep_in_fp32_modules_strict", None) or ())
    if dtype is torch.float16:  # these only guard against its narrow range
        globs += getattr(declaring, "_keep_in_fp32_modules", None) or ()
    patterns = [re.compile(glob.replace("*", ".*")) for glob in globs]
    return {name for name in model.state_dict() if any(pattern.search(name) for pattern in patterns)}
