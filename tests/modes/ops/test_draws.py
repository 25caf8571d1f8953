"""Random ops: a sampler that draws in another way passes, and one that draws from another law does not."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from graphparity import UsageError
from graphparity.ops import assert_op, check_op

LOGITS = 2 * torch.randn(256, 12, generator=torch.Generator().manual_seed(0))
NARROW = torch.tensor([0.6, 0.3, 0.1]).log().expand(256, 3)
X = torch.randn(16, 16, generator=torch.Generator().manual_seed(1))


def sample(logits):
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


def gumbel(logits, shape=None):
    return (logits - (-torch.rand(shape or logits.shape).log()).log()).argmax(-1)


def invert(logits, draws):
    return (logits.softmax(-1).cumsum(-1) < draws).sum(-1).clamp(max=logits.shape[-1] - 1)


def top_k(logits, k):
    return logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)


def with_logprob(logits, chosen):
    return chosen, logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]


def noisy(x):
    return x + torch.randn_like(x)


def dropout(x, kept=None):
    return x * (torch.rand_like(x) < 0.7 if kept is None else kept) / 0.7


def on_the_host(*shape):
    with _disable_current_modes():
        draws = torch.rand(shape).tolist()
    return torch.tensor(draws)


def seeded(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def check(reference, candidate, x, **options):
    return check_op(reference, candidate, (x,), **{"random": True, **options})


RIGHT = {
    "gumbel": (sample, gumbel, LOGITS),
    "inverse": (sample, lambda x: invert(x, torch.rand(256, 1)), NARROW),
    "half precision": (sample, lambda x: gumbel(x.float()), LOGITS.bfloat16()),
    "with its log-probability": (
        lambda x: with_logprob(x, sample(x)),
        lambda x: with_logprob(x - x.logsumexp(-1, True), gumbel(x)),
        LOGITS,
    ),
    "dropout": (lambda x: F.dropout(x, 0.3), dropout, X),
    "dropout in half precision": (
        lambda x: F.dropout(x, 0.3),
        lambda x: dropout(x.float()).to(x.dtype),
        X.bfloat16(),
    ),
    "normal": (noisy, lambda x: x + torch.special.ndtri(torch.rand_like(x).clamp(min=1e-9)), X),
    "beside a result that is not drawn": (
        lambda x: (sample(x), x.T @ x),
        lambda x: (gumbel(x), x.flip(0).T @ x.flip(0)),
        LOGITS,
    ),
    "in place": (lambda x: x.exponential_(), lambda x: x.uniform_().neg_().log1p_().neg_(), X),
    "noise that the reference shares too": (lambda x: x + torch.randn(16), lambda x: x - torch.randn(16), X),
}


@pytest.mark.parametrize("name", RIGHT)
def test_another_right_sampler_passes_and_states_its_power(name):
    result = check(*RIGHT[name])
    assert result.ok, result
    assert "at most 1 check in a million" in str(result)
    assert "would detect a probability that is off by" in str(result)


def sliding(counter=itertools.count(), stream=seeded(5, 9999)):  # noqa: B008
    return stream[(start := next(counter)) : start + 256, None]


WRONG = {
    "63 and 27 for 60 and 30": (
        sample,
        lambda x: sample(x + torch.tensor([1.05, 0.9, 1]).log()),
        NARROW,
        "likeliest|quantile|rank|probability|draws that are",
    ),
    "temperature": (sample, lambda x: gumbel(x / 1.1), LOGITS, "in the reference"),
    "one row": (sample, lambda x: gumbel(torch.cat([x[:-1], x[:1]])), LOGITS, r"at \[255\]"),
    "a cut one token late": (
        lambda x: sample(top_k(x, 5)),
        lambda x: gumbel(top_k(x, 6)),
        LOGITS,
        "never gave",
    ),
    "a rare token that is not in the vocabulary": (
        sample,
        lambda x: gumbel(x).masked_fill(torch.rand(256) < 0.0004, 12),
        NARROW,
        "never gave.* one is 12",
    ),
    "a frozen seed": (sample, lambda x: invert(x, seeded(0, 256, 1)), LOGITS, "frozen seed"),
    "a few seeds": (
        sample,
        lambda x: invert(x, seeded(random.randrange(8), 256, 1)),
        LOGITS,
        "in the reference",
    ),
    "a sliding offset": (sample, lambda x: invert(x, sliding()), NARROW, "last call|elements"),
    "one draw for all rows": (sample, lambda x: invert(x, torch.rand(1, 1)), LOGITS, "apart|variance|repeat"),
    "one noise for all rows": (sample, lambda x: gumbel(x, (1, 12)), LOGITS, "apart|variance|repeat"),
    "the same noise in each block": (noisy, lambda x: x + torch.randn(8, 16).repeat(2, 1), X, "128 apart"),
    "one mask for all rows": (
        lambda x: x * (torch.rand(16, 16) < 0.5),
        lambda x: x * (torch.rand(16) < 0.5),
        X,
        "apart move together",
    ),
    "a result that is not drawn": (
        lambda x: (sample(x), x.exp()),
        lambda x: (gumbel(x), x.exp() * 1.00001),
        LOGITS,
        r"output\[1\]: wrong values",
    ),
    "a spread off by 5%": (noisy, lambda x: x + 1.05 * torch.randn_like(x), X, "rank|quantile"),
    "uniform for normal": (noisy, lambda x: x + 12**0.5 * (torch.rand_like(x) - 0.5), X, "rank|quantile"),
    "dropout that scales a little wrongly": (dropout, lambda x: 1.001 * dropout(x), X, "never gave"),
    "the log-probability of another draw": (
        lambda x: with_logprob(x, sample(x)),
        lambda x: (gumbel(x), with_logprob(x, gumbel(x))[1]),
        LOGITS,
        "goes with",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_sampler_is_caught_and_described(name):
    *call, words = WRONG[name]
    with pytest.raises(AssertionError, match=f"(?s)^MISMATCH.*({words})"):
        check(*call, capture=False).assert_ok()


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("rows", [1, 256])
def test_a_draw_that_a_capture_freezes_is_caught(is_random, rows):
    def reference(x):
        return invert(x, torch.rand(rows, 1))

    options = {"random": True, "calls": 256} if is_random else {}
    assert_op(reference, "graph", NARROW[:rows], **options)
    (finding,) = check_op(
        reference, lambda x: invert(x, on_the_host(rows, 1)), NARROW[:rows], **options
    ).findings
    assert finding.kind == "capture"


def test_a_sampler_with_a_generator_of_its_own_passes_unless_a_capture_freezes_it():
    own = torch.Generator().manual_seed(3)
    assert check(sample, lambda x: invert(x, torch.rand(256, 1, generator=own)), NARROW).ok

    def in_python(x):
        return invert(x, seeded(random.getrandbits(32), 256, 1))

    def in_lists(x):
        return invert(x, torch.tensor([[random.random()] for _ in x]))

    assert check(sample, in_python, NARROW, capture=False).ok
    assert [finding.kind for finding in check(sample, in_lists, NARROW).findings] == ["capture"]


def test_a_table_that_a_sampler_builds_once_is_stale():
    tables = {}
    result = check(sample, lambda x: gumbel(tables.setdefault(x.shape, x.clone())), LOGITS)
    assert [finding.kind for finding in result.findings] == ["stale"]


def test_a_generator_that_is_an_argument_is_seeded_anew_for_each_side():
    def drawing(shift):
        return lambda x, generator: invert(x, (torch.rand(256, 1, generator=generator) * shift) % 1)

    inputs = NARROW, torch.Generator().manual_seed(0)
    assert_op(drawing(1), drawing(-1), inputs, random=True)
    assert check_op(drawing(1), drawing(1.1), inputs, random=True).verdict == "mismatch"


def test_a_seed_that_happens_to_be_the_check_s_is_no_pass():
    result = check_op(lambda x: torch.rand(9), lambda x: seeded(0, 9), X, capture=False)
    assert result.verdict == "unverified" and "random=True" in result.checks[0].reasons[0]


@pytest.mark.parametrize("draws_again", [False, True])
def test_a_backward_must_use_the_forward_s_mask(draws_again):
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = torch.rand_like(x) >= 0.3
            return dropout(x, ctx.kept)

        @staticmethod
        def backward(ctx, upstream):
            return dropout(upstream.contiguous(), None if draws_again else ctx.kept)

    result = check(lambda x: F.dropout(x, 0.3), Dropout.apply, X.clone().requires_grad_())
    assert {finding.kind for finding in result.findings} == ({"dependence"} if draws_again else set()), result
    assert result.ok != draws_again


def test_what_cannot_be_sampled_says_what_to_do():
    frozen = check(lambda x: seeded(1, 256), lambda x: seeded(2, 256), X)
    assert "draws the same in every call" in frozen.checks[0].reasons[0]
    ragged = check(lambda x: x[torch.rand_like(x) < 0.5], lambda x: x[torch.rand_like(x) > 0.5], X)
    assert "pad it to one shape" in ragged.checks[0].reasons[0]
    with pytest.raises(UsageError, match="pass random=True too"):
        check(sample, gumbel, NARROW, random=False, calls=999)
    with pytest.raises(UsageError, match="calls must be from 256"):
        check(sample, gumbel, NARROW, calls=9)
