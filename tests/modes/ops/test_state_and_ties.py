"""Weights that go stale, accumulators, exact ties and results that cancel."""

import pytest
import torch
import torch.nn.functional as F

from graphparity.ops import assert_op, check_op


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def kinds(result):
    assert result.verdict != "unverified", result
    return [finding.kind for finding in result.findings]


def packing(key):
    packed = {}

    def linear(x, weight):
        if key(weight) not in packed:
            packed[key(weight)] = (
                weight,
                weight.T.float().contiguous(),
            )  # so its id and address are not reused
        return x @ packed[key(weight)][1]

    return linear


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize(
    "key", [lambda w: w.shape, id, torch.Tensor.data_ptr], ids=["shape", "id", "address"]
)
def test_a_weight_that_is_packed_once_is_caught_by_name(key, dtype):
    inputs = randn(4, 64), (9 * randn(8, 64)).to(dtype)
    (finding,) = check_op(lambda x, w: x @ w.float().T, packing(key), inputs, capture=False).findings
    assert (finding.kind, finding.tensor) == ("stale", "w")


def test_a_packed_weight_that_is_renewed_passes():
    assert_op(lambda x, w: x @ w.T, packing(lambda w: (id(w), w._version)), (randn(4, 64), randn(8, 64)))


def test_a_weight_that_is_stale_in_one_of_its_two_uses_is_caught():
    linear = packing(id)
    result = check_op(lambda x, w: x @ w.T @ w, lambda x, w: linear(x, w) @ w, (randn(4, 64), randn(8, 64)))
    assert kinds(result) == ["stale"]


def test_a_kernel_is_not_blamed_for_made_up_values_that_it_does_not_accept():
    result = assert_op(lambda p: 1 - p[:, 0], lambda p: p[:, 1:].sum(-1), randn(4, 3).softmax(-1))
    assert "the sides differ on made-up values" in str(result)


def in_steps(a, b, steps, total=torch.float32):
    result = torch.zeros(len(a), b.shape[1], dtype=total)
    for left, right in zip(a.chunk(steps, 1), b.chunk(steps), strict=True):
        result = result + left @ right
    return result.to(a.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_running_total_in_half_precision_is_told_from_terms_that_are_rounded(dtype):
    for seed in range(3):
        inputs = randn(16, 256, seed=seed).to(dtype), randn(256, 16, seed=9 + seed).to(dtype)
        assert kinds(check_op(torch.matmul, lambda a, b: in_steps(a, b, 8, dtype), inputs)) in (
            ["precision"],
            ["value"],
        )
        assert_op(torch.matmul, lambda a, b: in_steps(a, b, 8), inputs)
        assert_op(torch.matmul, lambda a, b: (a[:, :, None] * b).sum(1), inputs)


SCORES = randn(50, 16).mul(2).round()
EXPERTS = randn(16, 8)


def mix(chosen):
    return (SCORES.gather(1, chosen).softmax(-1)[..., None] * EXPERTS[chosen]).sum(1)


def from_the_end(scores, k):
    return scores.shape[-1] - 1 - scores.flip(-1).sort(descending=True, stable=True).indices[:, :k]


def at_random(scores, k):
    """Breaks ties in no order, where no dispatch mode can see."""
    jittered = (scores + randn(*scores.shape) / 99).numpy()
    return torch.from_numpy((-jittered).argsort(-1)[:, :k].copy())


TIES = {
    "top-k": (lambda s: s.topk(4).indices, lambda s: from_the_end(s, 4)),
    "top-k in any order": (lambda s: s.topk(4).indices, lambda s: at_random(s, 4)),
    "a mix of the top k": (lambda s: mix(s.topk(4).indices), lambda s: mix(from_the_end(s, 4))),
    "a sort that is cut": (
        lambda s: mix(s.sort(descending=True, stable=True).indices[:, :4]),
        lambda s: mix(s.topk(4).indices),
    ),
    "argmax": (lambda s: s.argmax(-1), lambda s: at_random(s, 1)[:, 0]),
    "argmin of columns": (lambda s: (-s.T).min(0).indices, lambda s: from_the_end(s, 1)[:, 0]),
    "argsort": (lambda s: s.argsort(descending=True), lambda s: at_random(s, s.shape[-1])),
}


@pytest.mark.parametrize("options", [{}, {"strict": True, "atol": 1e-6}], ids=["measured", "fixed"])
@pytest.mark.parametrize("name", TIES)
def test_an_exact_tie_may_be_broken_either_way(name, options):
    assert assert_op(*TIES[name], SCORES, capture=False, **options).checks[0].tally.ties


def test_a_gradient_follows_the_tie_as_the_candidate_broke_it():
    scores = SCORES.clone().requires_grad_()
    assert_op(lambda s: s.topk(4).values, lambda s: s.gather(1, from_the_end(s, 4)), scores, gradients=True)


NO_TIES = {
    "the fifth for the fourth": (lambda s: s.topk(4).indices, lambda s: from_the_end(s, 5)[:, [0, 1, 2, 4]]),
    "one index twice": (
        lambda s: s.topk(4).indices,
        lambda s: (s[:, None] == s.topk(4).values[..., None]).int().argmax(-1),
    ),
    "a stable sort that is not": (
        lambda s: s.argsort(descending=True, stable=True),
        lambda s: from_the_end(s, 16),
    ),
    "a tie, and a small error": (lambda s: mix(s.topk(4).indices), lambda s: 1.001 * mix(from_the_end(s, 4))),
    "a near tie": (lambda s: (s - torch.arange(16) / 1e4).argmax(-1), lambda s: from_the_end(s, 1)[:, 0]),
}


@pytest.mark.parametrize("name", NO_TIES)
def test_ties_excuse_nothing_else(name):
    assert kinds(check_op(*NO_TIES[name], SCORES)) == ["value"]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_confident_loss_is_judged_by_the_size_of_its_terms(reduction):
    def fused(x, target, error=0.0):
        losses = x.logsumexp(-1) - x.gather(1, target[:, None])[:, 0] + error
        return losses.mean() if reduction == "mean" else losses

    def reference(x, target):
        return F.cross_entropy(x, target, reduction=reduction)

    for seed in range(3):
        logits = randn(4, 128, seed=seed).mul(12).requires_grad_()
        assert_op(reference, fused, (logits, logits.argmax(-1)))
        assert kinds(check_op(reference, lambda *both: fused(*both, 1e-3), (logits, logits.argmax(-1)))) == [
            "value"
        ]
    logits = randn(64).abs() + 8
    assert_op(
        lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x), reduction=reduction),
        lambda x: _reduced(F.softplus(x) - x, reduction),
        logits,
    )


def test_a_half_precision_result_that_is_exactly_zero_is_judged_by_its_terms():
    def nothing(x, error=0.0):
        return (x.float() - (x * 3).float() / 3 + error * x).to(x.dtype)

    x = randn(200).bfloat16()
    assert_op(lambda x: x - x, nothing, x)
    assert kinds(check_op(lambda x: x - x, lambda x: nothing(x, 0.03), x)) == ["value"]


def _reduced(losses, reduction):
    return losses.mean() if reduction == "mean" else losses
