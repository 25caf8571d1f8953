"""RMSNorm in one Triton kernel, its plain reference, and a patch that puts the kernel in a whole model."""

import torch
import triton
import triton.language as tl

BLOCK = 64


def rms_norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


@triton.jit(do_not_specialize=["width", "row_stride", "column_stride", "weight_stride"])
def rms_norm_kernel(
    x, weight, out, width, row_stride, column_stride, weight_stride, eps, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    x += row * row_stride
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns * column_stride, mask=columns < width, other=0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        values = tl.load(x + columns * column_stride, mask=inside, other=0.0).to(tl.float32)
        gain = tl.load(weight + columns * weight_stride, mask=inside, other=0.0).to(tl.float32)
        tl.store(out + row * width + columns, values * scale * gain, mask=inside)


def fused_rms_norm(x, weight, eps):
    rows = x.flatten(0, -2)
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    rms_norm_kernel[(len(rows),)](
        rows, weight, out, rows.shape[1], *rows.stride(), weight.stride(0), eps, BLOCK
    )
    return out


def use_in_model(model, kernel=fused_rms_norm):
    """For `--mode 'patch("rms_norm:use_in_model")'`."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = lambda x, norm=module: kernel(x, norm.weight, norm.variance_epsilon)
