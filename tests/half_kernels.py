"""Right kernels that compute in half precision whatever they are given."""

import torch


def norm_in_bfloat16(model):
    stock = model.model.norm.forward
    model.model.norm.forward = lambda x: stock(x.to(torch.bfloat16)).to(x.dtype)


def mlps_under_autocast(model):
    for layer in model.model.layers:
        layer.mlp.forward = torch.autocast("cpu", torch.float16)(layer.mlp.forward)
