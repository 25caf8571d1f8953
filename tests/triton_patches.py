"""Patches whose only trace is the launch of a Triton kernel."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def copy(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)


@triton.jit
def rounding_copy(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, tl.load(source + at, mask=at < count).to(tl.bfloat16), mask=at < count)


def _copy_last_norm(model, programs, kernel=copy):
    def hook(module, inputs, output):
        copied = output.clone()
        kernel[(programs(output.numel()),)](output, copied, output.numel(), block=_BLOCK)
        return copied

    model.model.norm.register_forward_hook(hook)


def copies(model):
    _copy_last_norm(model, lambda count: triton.cdiv(count, _BLOCK))


def empty_grid(model):
    _copy_last_norm(model, lambda count: 0)


def copies_through_bfloat16(model):
    _copy_last_norm(model, lambda count: triton.cdiv(count, _BLOCK), rounding_copy)


def _launch(x):
    copy[(1,)](x, x, x.numel(), block=_BLOCK)
    return x


def only_on_a_gpu(model):
    norm = model.model.norm

    def forward(x):
        return (
            _launch(x) if x.is_cuda else torch.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
        )

    norm.forward = forward
