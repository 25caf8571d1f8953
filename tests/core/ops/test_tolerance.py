"""Other right ways to compute a thing pass; small wrong ones do not."""

import math

import pytest
import torch
import torch.nn.functional as F

from graphparity.ops import check_op
from ordinary_ops import DTYPES


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def check(reference, candidate, *inputs, **options):
    return check_op(reference, candidate, inputs, capture=False, **options)


def plain_sum(x):
    """One accumulator, left to right, in float32."""
    return torch.from_numpy(x.float().numpy().cumsum(-1)[..., -1:].copy()).squeeze(-1).to(x.dtype)


def norm(x, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def flash(q, k, v):
    """Rounds the weights to the input's dtype before it uses them, as fused attention does."""
    scores = q.float() @ k.float().mT / 4
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.to(v.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(v.dtype)


def attention(q, k, v):
    return ((q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(v.dtype)


def softmax_in_base_2(x):
    scaled = x.float() * (9 / math.log(2))
    return F.normalize((scaled - scaled.amax(-1, keepdim=True)).exp2(), p=1, dim=-1).to(x.dtype)


RIGHT = {
    "a long plain sum": (lambda x: x.sum(-1), plain_sum, [(16, 4096)]),
    "one sum that cancels": (lambda x: x.sum(), plain_sum, [(1000,)]),
    "a matmul in two halves": (
        lambda a, b: (a.float() @ b.float()).to(a.dtype),
        lambda a, b: (a[:, :99].float() @ b[:99].float() + a[:, 99:].float() @ b[99:].float()).to(a.dtype),
        [(30, 300), (300, 30)],
    ),
    "tanh through sigmoid": (torch.tanh, lambda x: (2 * (2 * x.float()).sigmoid() - 1).to(x.dtype), [(999,)]),
    "gelu through erf": (
        lambda x: F.gelu(3 * x),
        lambda x: (1.5 * x.float() * (1 + (3 * x.float() / math.sqrt(2)).erf())).to(x.dtype),
        [(999,)],
    ),
    "softmax in base 2": (
        lambda x: (9 * x).softmax(-1),
        softmax_in_base_2,
        [(20, 200)],
    ),
    "fused attention": (attention, flash, [(64, 16)] * 3),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", RIGHT)
def test_another_right_algorithm_passes(name, dtype):
    reference, candidate, shapes = RIGHT[name]
    for seed in range(5):
        inputs = [randn(*shape, dtype=dtype, seed=9 * seed + n) for n, shape in enumerate(shapes)]
        result = check(reference, candidate, *inputs)
        assert result.ok, result


def one_pass_variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


MASK = torch.full((40, 40), -1e9).triu(-20)
WRONG = {
    "another epsilon": (norm, lambda x: norm(x, 1e-5), randn(8, 128)),
    "the tanh form of gelu": (F.gelu, lambda x: F.gelu(x, approximate="tanh"), randn(99)),
    "a trip through half precision": (lambda x: x @ x.T, lambda x: x.half().float() @ x.T, randn(9, 500)),
    "one term left out": (lambda x: x.sum(-1), lambda x: x[:, 1:].sum(-1), randn(9, 4096)),
    "a variance that cancels": (lambda x: x.var(-1, correction=0), one_pass_variance, randn(9, 99) + 300),
    "an error beside a mask": (lambda x: x + MASK, lambda x: 1.001 * x + MASK, randn(40, 40)),
    "an error in a tiny tensor": (lambda x: x * 1e-12, lambda x: x * 1.001e-12, randn(9)),
    "the wrong side of a jump": (torch.round, lambda x: (x + 0.5).floor(), torch.arange(9) / 2),
    "float32 in place of float64": (torch.exp, lambda x: x.float().exp().double(), randn(9).double()),
    "two percent in bfloat16": (norm, lambda x: norm(x) * 1.02, randn(8, 128, dtype=torch.bfloat16)),
    "a rounding that is meant": (lambda x: x.half().float(), lambda x: x + 0, randn(99)),
    "an update made through .float()": (lambda x: x.float().mul_(2) + 0, lambda x: x * 2, randn(9)),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_small_real_error_fails(name):
    reference, candidate, x = WRONG[name]
    assert {finding.kind for finding in check(reference, candidate, x).findings} & {
        "value",
        "precision",
        "mutation",
    }


def test_errors_that_are_each_small_and_together_too_large_are_lost_precision():
    x = randn(4000, dtype=torch.bfloat16)
    (finding,) = check(torch.clone, lambda x: (x.view(torch.int16) + 1).view(x.dtype), x.abs() + 1).findings
    assert finding.kind == "precision"


def test_weights_that_the_reference_closes_over_are_widened_too():
    layer = torch.nn.Linear(300, 20)
    layer.weight.data, layer.bias.data = randn(20, 300, seed=1), randn(20, seed=2)
    result = check(layer, lambda x: (x[:, None] * layer.weight).flip(-1).sum(-1) + layer.bias, randn(50, 300))
    assert result.ok and not result.checks[0].notes, result
    assert layer.weight.dtype is torch.float32


def test_a_reference_with_no_float64_form_says_so_and_still_tells_right_from_wrong():
    def reference(x):
        return x.view(torch.int32).view(torch.float32).sum(-1)

    result = check(reference, plain_sum, randn(50, 500))
    assert result.ok, result
    assert "does not run in float64" in str(result)
    assert not check(reference, lambda x: plain_sum(x) * 1.0001, randn(50, 500)).ok


def test_a_choice_that_half_precision_made_wrongly_is_a_counted_tie_unless_the_tolerance_is_fixed():
    def reference(x):
        return (x + 256).argmax()

    x = torch.tensor([0.1, 0.2, 0.3], dtype=torch.bfloat16)
    assert "bfloat16  1 tie\n" in str(check(reference, lambda x: x.argmax(), x))
    assert not check(reference, lambda x: x.argmax(), x, strict=True).ok
    assert not check(reference, lambda x: x.argmax() - 1, x).ok


@pytest.mark.parametrize(
    ("options", "passing", "failing"),
    [
        ({"strict": True}, 0.9e-5, 1.1e-5),
        ({"rtol": 0.01}, 0.009, 0.011),
        ({"rtol": 0, "atol": 0.5}, 0.24, 0.26),
    ],
)
def test_a_fixed_tolerance_is_atol_plus_rtol_of_the_reference(options, passing, failing):
    x = torch.full((3,), 2.0, dtype=torch.float64)
    assert check(torch.clone, lambda x: x * (1 + passing), x, **options).ok
    assert not check(torch.clone, lambda x: x * (1 + failing), x, **options).ok


def test_values_whose_squares_overflow_are_judged_like_any_others():
    x = 400 + randn(16, dtype=torch.float64)
    assert check(torch.exp, lambda x: (x / 2).exp().square(), x).ok
    assert check(torch.exp, lambda x: 2 * x.exp(), x).verdict == "mismatch"


def test_a_lone_element_may_round_its_terms_and_may_not_lose_one():
    def difference(a, b):
        return (a.float().exp() - b.float().exp()).to(a.dtype)

    a, b = (torch.tensor([value], dtype=torch.bfloat16) for value in (1.2890625, 1.1015625))
    assert check(difference, lambda a, b: a.exp() - b.exp(), a, b, explore=False).ok
    assert check(difference, lambda a, b: a.exp() - 1.1 * b.exp(), a, b, explore=False).findings
