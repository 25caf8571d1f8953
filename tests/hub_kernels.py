"""A model into which `kernels` has put a layer, as `from_pretrained` does on a GPU."""

import kernels
import torch

from graphparity_modes.models.tiny import build_tiny


class WrongNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, 1e-2)


class Repository:
    layer_name = "WrongNorm"

    def load(self):
        return WrongNorm


def with_a_wrong_norm():
    model = build_tiny("tiny:llama")
    kernels.register_kernel_mapping({"RMSNorm": {"cpu": Repository()}})
    model.set_use_kernels(True)
    return model
