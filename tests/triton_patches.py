"""Patches whose only trace is the launch of a Triton kernel."""

import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def copy(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)


def _copy_last_norm(model, programs):
    def hook(module, inputs, output):
        copied = output.clone()
        copy[(programs(output.numel()),)](output, copied, output.numel(), block=_BLOCK)
        return copied

    model.model.norm.register_forward_hook(hook)


def copies(model):
    _copy_last_norm(model, lambda count: triton.cdiv(count, _BLOCK))


def empty_grid(model):
    _copy_last_norm(model, lambda count: 0)
