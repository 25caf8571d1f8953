"""The plain model with its keys and values rounded to a quantized cache's bits, to show their noise."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.mode import Mode
from graphparity.runner import RunSpec
from graphparity_modes.engines.generate.part import Generate
from graphparity_modes.inprocess.cache import AttentionLayer
from graphparity_modes.inprocess.runner import ModelRunner

_DEFAULTS = {"nbits": 4, "q_group_size": 64}  # those of transformers' QuantizedCache


class RoundedCacheRunner(ModelRunner):
    def __init__(self, spec: RunSpec) -> None:
        (part,) = spec.mode.parts
        assert isinstance(part, Generate)
        super().__init__(replace(spec, mode=Mode()))
        config, update = _DEFAULTS | (part.cache_config or {}), AttentionLayer.update

        def rounding(layer: AttentionLayer, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
            both = (rounded(each, config["nbits"], config["q_group_size"]) for each in (keys, values))
            return update(layer, *both, *args, **kwargs)

        AttentionLayer.update = rounding  # type: ignore[assignment, method-assign]  # the worker is its own


def rounded(values: Tensor, bits: int, group: int) -> Tensor:
    """Each group of neighbours gets 2**bits even levels, from its least value to its greatest."""
    flat = values.float().flatten()
    groups = torch.cat([flat, flat[-1:].expand(-len(flat) % group)]).view(-1, group)
    least, greatest = groups.aminmax(dim=1, keepdim=True)
    step = ((greatest - least) / (2**bits - 1)).clamp(min=torch.finfo(torch.float32).tiny)
    levels: Tensor = ((groups - least) / step).round() * step + least
    return levels.flatten()[: len(flat)].view(values.shape).to(values.dtype)
