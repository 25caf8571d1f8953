"""What the manual of release 8c77480 added, as pytest tests. Never edit it."""

import pytest
import torch
from second_code import product, square

from graphparity import check, check_invariance, score
from graphparity.ops import assert_op, check_op, load_inputs
from graphparity_modes.paged import PagedStep, use_paged_attention

MODEL = "tiny:llama,layers=1"
SMALL = {"prompts": ["The sea", "def"], "steps": 3}
WRONG = 'patch("second_code:scale_norm")'


def test_check():
    fused = 'patch("second_code:fuse", proof="second_code:silu")'
    half, twin = check(MODEL, fused, dtype="bfloat16", modules=True, cache=False, **SMALL).assert_ok().checks
    assert half.coverage.unseen and half.tally.median_limit and twin.twin_of == "bfloat16"
    assert check(MODEL, WRONG, fail_fast=True, **SMALL).findings[0].place
    assert check(MODEL, "noting", exact=True, update_weights=True, **SMALL).checks[0].notes == ("a remark",)
    assert check("second_code:Bigram", "graph", **SMALL).ok
    assert PagedStep and callable(use_paged_attention)


def test_other_kinds_of_check():
    assert check_invariance(MODEL, "eager", relations=["prefill-or-decode"], **SMALL).ok
    assert check(MODEL, "graph", sampling="temperature=0.8, top_p=0.9", effort="quick").checks[0].tally.draws
    assert [each.mode for each in score("tiny:llama", "rollouts.jsonl").assert_ok().checks] == [
        "sampler",
        "trainer",
    ]


def test_ops():
    (x,), _ = load_inputs("inputs.safetensors")
    assert (
        x.requires_grad and assert_op(square, product, "inputs.safetensors").checks[0].evidence["gradients"]
    )
    assert check_op(square, lambda x: x * x.detach(), (torch.ones(3),), gradients=True).findings[0].tensor
    assert_op(torch.rand_like, lambda x: 1 - torch.rand_like(x), (torch.ones(8),), random=True, calls=256)


def test_own_engine():
    result = check(
        "any", ["steady(fast=True)", "steady(fast=True, error=0.1)"], reference="steady", top_k=2, **SMALL
    )
    assert [each.verdict for each in result.checks] == ["pass", "mismatch"]


@pytest.mark.parity(models=[MODEL], modes=["graph(sizes=[3])"], reference="graph", **SMALL)
def test_plugin(parity):
    parity.golden()
