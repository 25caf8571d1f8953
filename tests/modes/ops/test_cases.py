"""Small cases from real kernels' faults, and right kernels that resemble them, each with its verdict."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from graphparity import check_op


def swiglu(x, gate, up):
    return F.silu(x @ gate.T) * (x @ up.T)


class LostTerm(torch.autograd.Function):
    """The forward is right, and the input's gradient lacks one of its two terms (Liger-Kernel#1413)."""

    @staticmethod
    def forward(ctx, x, gate, up):
        ctx.save_for_backward(x, gate, up)
        return swiglu(x, gate, up)

    @staticmethod
    def backward(ctx, upstream):
        x, gate, up = ctx.saved_tensors
        g, u = x @ gate.T, x @ up.T
        s = g.sigmoid()
        dg, du = upstream * u * s * (1 + g * (1 - s)), upstream * F.silu(g)
        return dg @ gate, dg.T @ x, du.T @ x


def pick(probs, draws=None):
    draws = torch.rand(len(probs), 1) if draws is None else draws
    return (probs.cumsum(-1) < draws).sum(-1).clamp(max=probs.shape[-1] - 1)


def pick_with_host_draws(probs):
    """The draws reach the kernel as launch arguments, so every replay repeats them (Megatron-LM#5697)."""
    with _disable_current_modes():
        draws = torch.rand(len(probs), 1).tolist()
    return pick(probs, torch.tensor(draws))


def sample(logits, draft):
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


def accept_or_resample(logits, draft):
    probs = logits.softmax(-1)
    kept = torch.rand(len(draft)) < probs.gather(1, draft[:, None])[:, 0]
    return torch.where(kept, draft, torch.multinomial(probs.scatter(1, draft[:, None], 0.0), 1)[:, 0])


def accept_the_best(logits, draft):
    """Verification ignores the temperature (sglang#31214)."""
    return logits.argmax(-1)


def mix(scores, experts, chosen):
    share = scores.float().gather(1, chosen).softmax(-1)
    return (share[..., None] * experts.float()[chosen]).sum(1).to(scores.dtype)


def half_accumulator(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype)
    for left, right in zip(a.split(32, 1), b.split(32), strict=True):
        total = total + left @ right
    return total


def packed_once(x, weight, packed={}):  # noqa: B006
    return x @ packed.setdefault(weight.shape, weight.T.contiguous())


def returns_nothing(x):
    x * 2


def cases(seed):
    """Name, right verdict, reference, candidate, inputs, options."""
    torch.manual_seed(seed)
    trainable = tuple(torch.randn(n, 32).div(3).requires_grad_() for n in (8, 48, 48))
    drafted = (torch.randn(12).expand(256, 12).clone(), torch.full((256,), 3))
    confident = torch.randn(4, 128) * 8
    return [
        ("lost gradient term", "mismatch", swiglu, LostTerm.apply, trainable, {}),
        ("frozen draws", "mismatch", pick, pick_with_host_draws, (torch.randn(64, 50).softmax(-1),), {}),
        ("rejection sampler", "pass", sample, accept_or_resample, drafted, {"random": True}),
        ("greedy verification", "mismatch", sample, accept_the_best, drafted, {"random": True}),
        (
            "exact tie at the top-k cut",
            "pass",
            lambda s, e: mix(s, e, s.topk(6).indices),
            lambda s, e: mix(s, e, s.sort(descending=True, stable=True).indices[:, :6]),
            (torch.randn(222, 64).bfloat16(), torch.randn(64, 32).bfloat16()),
            {},
        ),
        (
            "fused cross-entropy",
            "pass",
            lambda x, t: F.cross_entropy(x, t, reduction="none"),
            lambda x, t: x.logsumexp(-1) - x.gather(1, t[:, None])[:, 0],
            (confident, confident.argmax(-1)),
            {},
        ),
        (
            "half accumulator",
            "mismatch",
            torch.matmul,
            half_accumulator,
            (torch.randn(16, 256).bfloat16(), torch.randn(256, 16).bfloat16()),
            {},
        ),
        (
            "weight packed once",
            "mismatch",
            lambda x, w: x @ w.T,
            packed_once,
            (torch.randn(4, 64), torch.randn(8 + seed, 64)),
            {},
        ),
        ("no result", "unverified", returns_nothing, lambda x: None, (torch.randn(4, 64),), {}),
        ("no elements", "unverified", lambda x: x * 2, lambda x: x * 3, (torch.randn(0, 4),), {}),
        (
            "all NaN",
            "unverified",
            lambda x: (x - 10).log(),
            lambda x: (x - 20).sqrt(),
            (torch.randn(4, 64),),
            {},
        ),
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [name for name, *_ in cases(0)])
def test_each_case_gets_its_verdict(name, seed):
    right, reference, candidate, inputs, options = next(rest for each, *rest in cases(seed) if each == name)
    result = check_op(reference, candidate, inputs, **options)
    assert result.verdict == right, result
