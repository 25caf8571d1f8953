import pytest
import torch
from hypothesis import find, given, strategies

from graphparity import UsageError, Verdict
from graphparity.ops import assert_op, check_op, dtypes, sizes, tensors

ROWS, DTYPE = sizes(0, 9), dtypes()


@given(tensors(ROWS, 3, dtype=DTYPE, low=-1, high=2), tensors(ROWS, dtype=DTYPE))
def test_a_size_or_dtype_that_is_used_twice_is_shared_and_values_keep_to_their_range(x, y):
    assert (len(x), x.dtype) == (len(y), y.dtype)
    assert ((x >= -1) & (x <= 2)).all()


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x.numel() == 0,
        lambda x: x.shape[1] == 129,
        lambda x: x.shape[1] == 127,
        lambda x: x.storage_offset() > 0,
        lambda x: x.stride(1) > 1,
        lambda x: x.stride(1) == 1 and not x.is_contiguous(),
        lambda x: bool(x.isnan().any()),
    ],
)
def test_edges_are_reached(wanted):
    assert wanted(find(tensors(sizes(0, 3), sizes(1, 200, block=128), special=[torch.nan]), wanted))


def test_integers_cover_their_dtype_and_a_bound_may_be_a_size():
    assert find(tensors(9, dtype=torch.int64), lambda x: bool((x > 2**53).any())).dtype is torch.int64
    last = sizes(0, 5)
    indices = tensors(99, dtype=torch.int32, low=0, high=last)
    assert_op(lambda at, last: at * 0 + last, lambda at, last: at * 0 + at.max(), (indices, last), examples=9)


@pytest.mark.parametrize("seed", range(3))
def test_a_failure_shrinks_across_shared_dimensions(seed):
    def first_block(x, y):
        return (x * y)[:, :32].sum(-1)

    width = sizes(1, 200, block=32)
    inputs = tensors(sizes(0, 9), width), tensors(width)
    result = check_op(lambda x, y: (x * y).sum(-1), first_block, inputs, capture=False, seed=seed)
    assert result.checks[0].notes[0] == "smallest failing input: x = float32[1, 33], y = float32[33]"


def test_a_passing_search_counts_its_inputs_and_takes_a_whole_strategy_and_keywords():
    inputs, kwargs = (
        strategies.tuples(tensors(ROWS.map(lambda n: n + 1), dtype=DTYPE)),
        {"by": strategies.integers(0, 3)},
    )
    result = check_op(lambda x, by: x * by, lambda x, by: by * x, inputs, kwargs, examples=20)
    assert result.ok, result
    assert result.checks[0].notes == ("20 generated inputs passed",)


def test_empty_inputs_are_passed_over_but_cannot_make_a_pass():
    assert "has no elements" in str(assert_op(torch.neg, lambda x: -x, (tensors(sizes(0, 1)),), examples=9))
    assert check_op(torch.neg, torch.abs, (tensors(0),), examples=9).verdict is Verdict.UNVERIFIED


def test_inputs_that_both_sides_refuse_are_passed_over_but_cannot_make_a_pass():
    assert "both sides raised" in str(assert_op(torch.max, lambda x: x.max(), (tensors(ROWS),), examples=9))
    assert check_op(torch.max, lambda x: x.max(), (tensors(0),), examples=9).verdict is Verdict.UNVERIFIED
    assert check_op(torch.sin, torch.cos, (tensors(0),), examples=9).verdict is Verdict.UNVERIFIED


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: sizes(5, 2), "low <= high"),
        (lambda: sizes(1, 2, block=0), "block must be"),
        (lambda: dtypes("float16"), "like torch.float16"),
        (lambda: tensors((2, 3)), "write tensors"),
        (lambda: tensors(2, low=1), "both low and high"),
        (lambda: tensors(2, layouts=["strides"]), "did you mean 'strided'"),
        (lambda: check_op(torch.sin, torch.cos, (tensors(2, low=2, high=1),)), "in order"),
        (lambda: check_op(torch.sin, torch.cos, (tensors(2),), on_host="y"), "unknown on_host"),
        (lambda: check_op(torch.sin, torch.cos, (tensors(2).filter(lambda x: False),)), "no input at all"),
    ],
)
def test_a_wrong_strategy_gets_one_line(mistake, words):
    with pytest.raises(UsageError, match=words):
        mistake()
