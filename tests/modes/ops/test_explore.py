import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import hidden_triggers
from graphparity import UsageError
from graphparity.ops import assert_op, check_op, load_inputs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("right", "reference", "candidate", "inputs", "options"),
    [
        pytest.param(*case, id=name, marks=[pytest.mark.slow] * ("launch" in name or "tail" in name))
        for name, *case in hidden_triggers.cases()
    ],
)
def test_one_ordinary_input_gives_the_right_verdict(right, reference, candidate, inputs, options):
    assert (result := check_op(reference, candidate, inputs(), **options)).verdict == right, result


def row_sums(x):
    return x.sum(-1)


def first_tile_only(x):
    return x[:, :64].sum(-1)


def test_a_size_past_a_constant_is_found_shrunk_and_saved(tmp_path):
    x, path = torch.randn(4, 20), tmp_path / "found.safetensors"
    assert "any other input (explore=True)" in str(assert_op(row_sums, first_tile_only, (x,), explore=False))
    (finding,) = check_op(row_sums, first_tile_only, (x,), save=path).findings
    assert finding.message.startswith(
        "on your input with its size of 20 changed to 65, and the other sizes cut down"
    )
    assert load_inputs(path)[0][0].shape == (1, 65)
    assert not check_op(row_sums, first_tile_only, path, explore=False).ok


def test_a_contract_or_a_refusal_keeps_such_a_size_out():
    def refusing(x):
        assert x.shape[1] <= 64
        return first_tile_only(x)

    x = torch.randn(4, 20)
    assert_op(row_sums, first_tile_only, (x,), valid=lambda x: x.shape[1] <= 64)
    assert (
        assert_op(row_sums, refusing, (x,)).checks[0].evidence["derived_inputs"]["refused_by_the_candidate"]
    )
    with pytest.raises(UsageError, match="valid raised TypeError"):
        check_op(row_sums, refusing, (x,), valid=lambda: True)
    with pytest.raises(UsageError, match="valid must be a function"):
        check_op(row_sums, refusing, (x,), valid=True)


def test_a_tuning_table_s_entries_are_reached_and_a_branch_that_is_not_is_listed():
    def tuned(x):
        if x.dtype is torch.float16:
            return x.float().sum(-1).half()
        return x.sum(-1) * SCALES[min(SCALES, key=lambda rows: abs(rows - len(x)))]

    def plain(x):
        if x.dtype is torch.float16:
            return x.float().sum(-1).half()
        return x.flip(-1).sum(-1)

    assert not check_op(row_sums, tuned, (torch.randn(4, 20),)).ok
    line = plain.__code__.co_firstlineno + 2
    assert f"never ran, from test_explore.py:{line};" in str(
        assert_op(row_sums, plain, (torch.randn(4, 20),))
    )


SCALES = {8: 1.0, 256: 1.0, 1024: 0.5}


def masked_sums(x, lengths):
    return torch.where(torch.arange(x.shape[1]) < lengths[:, None], x, 0).sum(-1)


def test_a_mask_that_multiplies_meets_junk():
    def multiplied(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(-1)

    (finding,) = check_op(masked_sums, multiplied, (torch.randn(3, 40), torch.tensor([9, 33, 20]))).findings
    assert "NaN in the 58 cells of x that the reference ignores" in finding.message


def test_a_length_at_a_block_s_edge_is_tried():
    def by_blocks(x, lengths):
        return masked_sums(x, lengths - 16 * (lengths % 16 == 0))

    (finding,) = check_op(masked_sums, by_blocks, (torch.randn(3, 40), torch.tensor([9, 35, 20]))).findings
    assert " in lengths" in finding.message


def test_the_first_and_the_last_slot_are_tried_beside_padding():
    def store(cache, values, slots):
        cache[slots[slots >= 0]] = values[slots >= 0]

    def zero_as_padding(cache, values, slots):
        cache[slots[slots > 0]] = values[slots > 0]

    def padding_wraps(cache, values, slots):
        last = cache[-1].clone()
        cache[slots] = values
        cache[-1] = last

    inputs = torch.randn(12, 8), torch.randn(4, 8), torch.tensor([5, -1, 9, 2])
    for candidate in (zero_as_padding, padding_wraps):
        assert "the indices 0 and 11 in slots" in str(check_op(store, candidate, inputs).findings[0].message)


def _rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _rope_on_half_the_table(x, cos, sin):
    half = x.shape[-1] // 2
    a, b, cos, sin = x[:, :half], x[:, half:], cos[:, :half], sin[:, :half]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _rope_inputs():
    angles = torch.randn(5, 8).repeat(1, 2)
    return torch.randn(5, 16), angles.cos(), angles.sin()


def _segments(x, offsets):
    return torch.stack([x[a:b].sum(0) for a, b in pairwise(offsets)])


# Each candidate is right, and leans on something that its input only shows.
CONTRACTS = {
    "a table of two equal halves": (_rope, _rope_on_half_the_table, _rope_inputs),
    "a ReLU has no slope either": (lambda x: torch.where(x > 0, x, 0), F.relu, lambda: (torch.randn(4, 20),)),
    "offsets in order": (
        _segments,
        lambda x, offsets: F.pad(x.cumsum(0), (0, 0, 1, 0))[offsets].diff(dim=0),
        lambda: (torch.randn(11, 8), torch.tensor([0, 3, 4, 11])),
    ),
    "a mask that says what the lengths say": (
        lambda x, lengths, mask: masked_sums(x, lengths),
        lambda x, lengths, mask: torch.where(mask, x, 0).sum(-1) + 0 * lengths,
        lambda: (
            torch.randn(3, 40),
            lengths := torch.tensor([9, 33, 20]),
            torch.arange(40) < lengths[:, None],
        ),
    ),
    "probabilities": (
        lambda p: p[:, 1:].sum(-1),
        lambda p: p.sum(-1).round() - p[:, 0],
        lambda: (torch.rand(4, 20).softmax(-1),),
    ),
    "a count of the elements": (
        lambda x, count: x.mean(),
        lambda x, count: x.sum() / count,
        lambda: (torch.randn(4, 20), 80),
    ),
    "a jump that rounding crosses": (
        lambda x: (x / x.abs().amax(-1, keepdim=True) * 127).round().to(torch.int8),
        lambda x: (x * (127 / x.abs().amax(-1, keepdim=True)))[:, : 2**17].round().to(torch.int8),
        lambda: (torch.randn(4, 20),),
    ),
    "a mask of minus infinity": (
        lambda x, mask: (x + mask).softmax(-1),
        lambda x, mask: x.masked_fill(mask.triu(1).isinf(), -math.inf).softmax(-1),
        lambda: (torch.randn(9, 9), torch.full((9, 9), -math.inf).triu(1)),
    ),
}


@pytest.mark.parametrize("name", CONTRACTS)
def test_what_looks_deliberate_in_an_input_is_kept(name):
    reference, candidate, inputs = CONTRACTS[name]
    assert_op(reference, candidate, inputs(), capture=False, valid=lambda x, *_: x.shape[-1] <= 2**17)


def test_invariance_needs_rows_that_it_can_tell_and_a_result_for_each():
    def scaled(x):
        return x / x.abs().max()

    (finding,) = check_op(scaled, lambda x: scaled(x), (torch.randn(4, 20),), invariant=True).findings
    assert finding.kind == "batch mates"
    assert (
        check_op(torch.sum, lambda x: x.sum(), (torch.randn(4, 20),), invariant=True).verdict == "unverified"
    )
    with pytest.raises(UsageError, match="cannot tell the 4 rows from another dimension"):
        check_op(torch.exp, lambda x: x.exp(), (torch.randn(4, 4),), invariant=True)


class TailBlind(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        gradient, whole = torch.zeros_like(upstream), upstream.shape[1] // 32 * 32
        gradient[:, :whole] = upstream[:, :whole] * 2
        return gradient


def test_a_backward_is_tried_on_other_sizes_too():
    inputs = (torch.randn(4, 64, requires_grad=True),)
    assert_op(lambda x: x + x, TailBlind.apply, inputs, explore=False)
    (finding,) = check_op(lambda x: x + x, TailBlind.apply, inputs).findings
    assert finding.tensor == "gradient of x" and "its size of 64 changed to" in finding.message


@pytest.mark.parametrize(("slip", "verdict"), [(0.0, "pass"), (0.5, "mismatch")])
@pytest.mark.parametrize("branch", ["x times 64", "scaled=True", "x laid out by columns"])
def test_a_branch_that_never_ran_is_steered_to(branch, slip, verdict):
    def plain(x, scaled):
        return x * (3 if scaled else 2)

    def branching(x, scaled):
        taken = {"x times 64": x.max() > 20, "scaled=True": scaled, "x laid out by columns": x.stride(1) > 1}
        if taken[branch]:
            return plain(x, scaled) + slip
        return plain(x, scaled)

    result = check_op(plain, branching, (torch.randn(4, 6), False), capture=False)
    assert result.verdict == verdict and "never ran" not in str(result)
    assert all(branch in finding.message for finding in result.findings)


def test_a_switch_that_the_reference_ignores_is_left_alone():
    def doubled(x, in_place):
        if in_place:
            return x.mul_(2)
        return x * 2

    assert "never ran" in str(assert_op(lambda x, in_place: x + x, doubled, (torch.randn(4, 6), False)))


def by_multinomial(logits):
    return logits.float().softmax(-1).multinomial(1)[:, 0]


def by_sorted_race(logits, bias):
    ranked, order = logits.float().softmax(-1).sort(descending=True)
    ranked[:, 0] += bias
    return order.gather(1, ranked.div_(torch.empty_like(ranked).exponential_()).argmax(-1, keepdim=True))[
        :, 0
    ]


def by_gumbel(logits, bias):
    scores = logits.float() * (1 + 5 * bias)
    return (scores - torch.empty_like(scores).exponential_().log()).argmax(-1)


@pytest.mark.parametrize(("bias", "verdict"), [(0.0, "pass"), (0.002, "mismatch")])
@pytest.mark.parametrize("sampler", [by_sorted_race, by_gumbel])
def test_a_bias_too_small_to_count_shows_in_the_probabilities(sampler, bias, verdict):
    inputs = (torch.randn(4, 50).bfloat16(),)
    result = check_op(by_multinomial, lambda x: sampler(x, bias), inputs, random=True, calls=512)
    assert result.verdict == verdict and "probabilities" in result.checks[0].evidence


def test_draws_that_are_pooled_afterwards_are_only_counted():
    def pooled_first(logits):
        return logits.softmax(-1).view(len(logits), -1, 2).sum(-1).multinomial(1)[:, 0]

    result = assert_op(
        lambda x: by_multinomial(x) // 2, pooled_first, (torch.randn(4, 50),), random=True, calls=512
    )
    assert "probabilities" not in result.checks[0].evidence


def rms_norm(x, epsilon=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


AT_OTHER_MAGNITUDES = {
    "an epsilon outside the root": (rms_norm, lambda x: x / (x.square().mean(-1, True).sqrt() + 1e-6), "256"),
    "no epsilon": (rms_norm, lambda x: rms_norm(x, 0), "256"),
    "a softmax that overflows": (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), "64"),
    "a tanh that overflows": (torch.tanh, lambda x: (2 * x).expm1() / ((2 * x).exp() + 1), "64"),
    "a missing clamp": (lambda x: F.silu(x.clamp(max=7)), F.silu, "64"),
}


@pytest.mark.parametrize("name", AT_OTHER_MAGNITUDES)
def test_a_fault_that_needs_small_or_large_values_is_found(name):
    reference, candidate, scale = AT_OTHER_MAGNITUDES[name]
    x = torch.randn(4, 64)
    assert_op(reference, candidate, (x,), explore=False)
    assert f" {scale}" in check_op(reference, candidate, (x,)).findings[0].message.partition(":")[0]


def test_a_right_formula_may_lose_digits_on_small_values():
    assert_op(torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, (torch.randn(4, 64),))
    assert_op(F.elu, lambda x: torch.where(x > 0, x, x.exp() - 1), (torch.randn(4, 64),))


def test_a_kernel_that_reads_a_stride_must_follow_it_and_one_that_reads_none_is_told_so():
    def doubled(x, row_stride):
        return x.as_strided(x.shape, (row_stride, 1)) * 2

    def checks_the_inner_stride_alone(x):
        assert x.stride(1) == 1
        return doubled(x, x.shape[1])

    def verdict_of(candidate):
        return check_op(lambda x: x * 2, candidate, (torch.randn(4, 20),)).checks[0]

    right, needs_contiguous = (
        verdict_of(lambda x: doubled(x, x.stride(0))),
        verdict_of(lambda x: doubled(x, x.shape[1])),
    )
    assert right.ok and not right.notes
    assert needs_contiguous.ok and "needs x to be contiguous" in needs_contiguous.notes[0]
    assert "x as a slice of wider rows" in verdict_of(checks_the_inner_stride_alone).findings[0].message
