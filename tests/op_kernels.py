"""Small Triton kernels, each right unless it is given a fault."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh

BLOCK = 16


def scale(x, factor):
    return x * factor


@triton.jit
def scale_kernel(x, out, count, stride, factor, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    reads, writes = at < count, at < count
    if FAULT == "no tail mask":
        reads, writes = at >= 0, at >= 0
    if FAULT == "one past the end":
        writes = at <= count
    if FAULT == "last unwritten":
        writes = at < count - 1
    step = 1 if FAULT == "ignored stride" else stride
    tl.store(out + at, tl.load(x + at * step, mask=reads, other=0.0) * factor, mask=writes)


def scaling(fault=""):
    def launch(x, factor):
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        scale_kernel[(triton.cdiv(len(x), BLOCK),)](x, out, len(x), x.stride(0), float(factor), fault, BLOCK)
        return out

    return launch


def row_sum(x):
    return x.sum(-1)


@triton.jit
def row_sum_kernel(x, out, width, ACCUMULATOR: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], ACCUMULATOR)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * width + at, mask=at < width, other=0.0).to(ACCUMULATOR)
    tl.store(out + tl.program_id(0), total.sum())


def summing(accumulator):
    def launch(x):
        out = x.new_empty(len(x))
        row_sum_kernel[(len(x),)](x, out, x.shape[1], accumulator, 64)
        return out

    return launch


def advance(positions, counts):
    """Returns the old positions, and moves them on."""
    old = positions.clone()
    positions += counts
    return old


@triton.jit
def advance_kernel(positions, counts, old, size, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    before, count = tl.load(positions + at, mask=at < size), tl.load(counts + at, mask=at < size)
    after = before + count
    if FAULT == "wrong update":
        after = before + tl.maximum(count, 1)
    if FAULT == "through float64":
        after = after.to(tl.float64).to(tl.int64)
    tl.store(old + at, before, mask=at < size)
    tl.store(positions + at, after, mask=at < size)


def advancing(fault=""):
    def launch(positions, counts):
        old = torch.empty_like(positions)
        advance_kernel[(1,)](positions, counts, old, len(positions), fault, BLOCK)
        return old

    return launch


@triton.jit
def doubling_in_python_kernel(x, out, BLOCK: tl.constexpr):
    at, total = tl.arange(0, BLOCK), 0
    for _ in range(2):
        total += tl.load(x + at)  # a compiled loop's variable must keep its type
    tl.store(out + at, total)


def double_only_interpreted(x):
    out = torch.empty_like(x)
    doubling_in_python_kernel[(1,)](x, out, len(x))
    return out


@triton.jit
def assembly_kernel(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    twice = tl.inline_asm_elementwise("add.f32 $0, $1, $1;", "=r,r", [tl.load(x + at)], tl.float32, True, 1)
    tl.store(out + at, twice)


def double_in_assembly(x):
    out = torch.empty_like(x)
    assembly_kernel[(1,)](x, out, len(x))
    return out


@triton.autotune([triton.Config({"DEPTH": 16}), triton.Config({"DEPTH": 32})], key=["depth"])
@triton.jit
def matmul_kernel(a, b, out, depth, DEPTH: tl.constexpr):
    side, total = tl.arange(0, 16), tl.zeros([16, 16], tl.float32)
    for start in range(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + side[:, None] * depth + inner[None, :])
        total += tl.dot(left, tl.load(b + inner[:, None] * 16 + side[None, :]), input_precision="ieee")
    tl.store(out + side[:, None] * 16 + side[None, :], total)


def matmul(a, b):
    out = a.new_empty(16, 16)
    matmul_kernel[lambda meta: (1,)](a, b, out, a.shape[1])
    return out


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=["count"])
@triton.jit
def tuned_kernel(x, out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 32)
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count)


def tuned_double(x):
    out = torch.empty_like(x)
    tuned_kernel[(1,)](x, out, len(x))
    return out


def special(x):
    return x.tanh() + x.erf() * x.abs() ** x + x.isinf()


@triton.jit
def libdevice_kernel(x, out, FAULT: tl.constexpr):
    at = tl.arange(0, 16)
    value = tl.load(x + at)
    total = tanh(value) + libdevice.isinf(value)
    weight = libdevice.erfc(value) if FAULT == "erfc" else libdevice.erf(value)
    total += weight * tl.extra.cuda.libdevice.pow(tl.abs(value), value)
    if FAULT == "no stand-in":
        total = libdevice.add_rz(total, total)
    tl.store(out + at, total)


def through_libdevice(fault=""):
    def launch(x):
        out = torch.empty_like(x)
        libdevice_kernel[(1,)](x, out, fault)
        return out

    return launch


def trainable_scaling(fault=""):
    """The fault is in the backward alone."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return scaling()(x, factor)

        @staticmethod
        def backward(ctx, upstream):
            return scaling(fault)(upstream, ctx.factor), None

    return Scale.apply


def fills_whole_tiles(a, b):
    """The contract of `matmul`, which has no masks and one program."""
    return len(a) == b.shape[1] == 16 and len(b) % 32 == 0
