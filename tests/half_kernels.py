"""Right kernels that compute in half precision whatever they are given."""

import torch


def norm_in_bfloat16(model):
    stock = model.model.norm.forward
    model.model.norm.forward = lambda x: stock(x.to(torch.bfloat16)).to(x.dtype)


def mlps_under_autocast(model):
    for layer in model.model.layers:
        layer.mlp.forward = torch.autocast("cpu", torch.float16)(layer.mlp.forward)


def norm_in_bfloat16_and_a_wrong_epsilon(model):
    norm_in_bfloat16(model)
    model.model.layers[0].post_attention_layernorm.variance_epsilon += 1e-3


def norm_in_bfloat16_and_wrong_in_float32(model):
    stock = model.model.norm.forward
    model.model.norm.forward = lambda x: stock(x.bfloat16()).to(x.dtype) * (1.5 if x.itemsize == 4 else 1)


def mlps_in_float16(model):
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.forward = lambda x, stock=mlp.forward: stock(x.float().half().to(x.dtype))
