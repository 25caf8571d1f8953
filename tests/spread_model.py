"""A model that is spread as one too large for its device is. `cpu:1` stands for a second device."""

import torch

from graphparity_modes.models.placement import spread
from graphparity_modes.models.tiny import build_tiny


def build():
    cpu = torch.device("cpu")
    return spread(build_tiny("tiny:llama"), cpu, {cpu: 0, torch.device("cpu:1"): 2**30})
