"""Plain callables on both sides: what is observed, and what is left alone."""

import ctypes
import dataclasses
import itertools
import json
import threading

import numpy as np
import pytest
import torch

from graphparity import ParityError, UsageError, Verdict
from graphparity.ops import assert_op, check_op
from graphparity.results.result import write_json
from graphparity.store.results import read_result


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def found(*arguments, **options):
    result = check_op(*arguments, **options)
    assert result.verdict is not Verdict.UNVERIFIED, result
    return [(finding.kind, finding.tensor) for finding in result.findings]


def reason(*arguments, **options):
    result = check_op(*arguments, **options)
    assert result.verdict is Verdict.UNVERIFIED, result
    return result.checks[0].reasons[0]


def raw(tensor, count, start=0):
    """The memory as a native kernel sees it."""
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(tensor.data_ptr() + 4 * start))


@dataclasses.dataclass
class Batch:
    lengths: torch.Tensor
    lock: object


def test_each_side_gets_the_same_strides_offsets_and_aliasing_and_the_caller_s_tensors_are_unchanged():
    base, seen = randn(6, 8), []
    before = base.clone()

    def spy(left, overlapping, same, wide):
        seen.append([(x.shape, x.stride(), x.storage_offset()) for x in (left, overlapping, wide)])
        assert same is left and left._base is overlapping._base is not None
        left.fill_(7.0)
        return overlapping[0, 0] + 0

    left = base[1:, 1::2]
    inputs = (left, base.t()[1:, 1:], left, base[0].expand(3, 8))
    assert_op(spy, lambda left, *others: (spy(left, *others), torch.tensor(7.0))[1], inputs, explore=False)
    assert torch.equal(base, before)
    assert all(
        one == [(x.shape, x.stride(), x.storage_offset()) for x in inputs[:2] + inputs[3:]] for one in seen
    )


def test_a_finding_gives_the_tensor_the_count_the_worst_index_and_both_values():
    def nested(x, wrong=0.0):
        return {"a": [x + 1, (None, x + wrong * torch.tensor([[0, 1, 0], [0, 0, 2]]))]}

    (finding,) = check_op(nested, lambda x: nested(x, 1.0), (torch.ones(2, 3),)).findings
    assert (finding.tensor, finding.count, finding.index) == ('output["a"][1][1]', 2, (1, 2))
    assert (finding.expected, finding.actual) == ("1.0", "3.0")


@pytest.mark.parametrize(
    ("reference", "candidate", "expected"),
    [
        (lambda x: x + 1, lambda x: (x + 1).double(), ("dtype", "output")),
        (lambda x: x + 1, lambda x: (x + 1)[None], ("shape", "output")),
        (lambda x: (x + 1, x + 2), lambda x: (x + 1,), ("structure", None)),
        (lambda x: x + 1, lambda x: None, ("structure", "output")),
        (lambda x: 2**60 + 1, lambda x: 2**60, ("value", "output")),
        (lambda x: 1.0, lambda x: 1.001, ("value", "output")),
        (lambda x: x > 0, lambda x: x > 0.5, ("value", "output")),
        (lambda x: x * 1j, lambda x: x * -1j, ("value", "output")),
        (lambda x: x.log(), lambda x: x.log().nan_to_num(), ("non-finite", "output")),
        (lambda x: x.abs() / 0, lambda x: -x.abs() / 0, ("non-finite", "output")),
        (lambda x: x.clone(), lambda x: x, ("aliasing", "output")),
        (lambda x: x[1:], lambda x: x[1:].clone(), ("aliasing", "output")),
        (lambda x: (x + 1, x + 1), lambda x: (x + 1,) * 2, ("aliasing", "output[0]")),
        (lambda x: x + 1, lambda x: x.add_(1).clone(), ("mutation", "x")),
        (lambda x: x + 1, lambda x: x[99], ("exception", None)),
        (lambda x: x[99], lambda x: x + 1, ("exception", None)),
    ],
)
def test_each_observable_difference_is_a_finding_of_its_kind(reference, candidate, expected):
    assert found(reference, candidate, (randn(12),)) == [expected]


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda x: x.log(), lambda x: x.log2() * np.log(2)),
        (lambda x: x.max(0), lambda x: [x.amax(0), x.argmax(0)]),
        (lambda x: (x + 1).tensor_split([2], 1), lambda x: (x[:, :2] + 1, x[:, 2:] + 1)),
        (lambda x: x.sum().item(), lambda x: x.flip(0).sum().item()),
        (lambda x: x[x > 0], lambda x: x.masked_select(x > 0)),
        (lambda x: x.exp(), lambda x: torch.from_numpy(np.exp(x.numpy()))),
        (lambda x: x.to(torch.float8_e4m3fn), lambda x: (x * 1).to(torch.float8_e4m3fn)),
        (lambda x: x.to_sparse(), lambda x: (x * 1).to_sparse()),
        (lambda x: torch.eye(4)[x.argmax(1)], lambda x: torch.nn.functional.one_hot(x.argmax(1), 4).float()),
        (lambda x: (x[:0] + 1, -x), lambda x: (x.new_empty(0, x.shape[1]), -x)),
        (lambda x: x + 1, lambda x: torch.tensor(0.0).add_(1) + x),
    ],
)
def test_harmless_differences_pass(reference, candidate):
    assert found(reference, candidate, (randn(3, 4),)) == []


def test_a_call_that_resizes_its_argument_runs_without_guards():
    def grow(x, out):
        out.resize_(x.shape).copy_(x)

    result = check_op(grow, lambda x, out: grow(x + 0, out), (randn(9), randn(2)))
    assert result.ok, result
    assert "no guard memory" in str(result)


def test_tensors_inside_objects_and_keyword_arguments_are_copied_and_compared_by_name():
    def step(*, batch, by):
        batch.lengths.add_(by)

    batch = Batch(torch.arange(4), threading.Lock())
    candidate = lambda *, batch, by: step(batch=batch, by=by + 1)  # noqa: E731
    assert found(step, candidate, (), {"batch": batch, "by": 1}) == [("mutation", "batch.lengths")]
    assert batch.lengths.tolist() == [0, 1, 2, 3]


def test_an_output_that_the_next_call_overwrites_is_caught_unless_the_reference_s_is_too():
    kept = torch.zeros(3)
    assert found(lambda x: x + 0, lambda x: kept.copy_(x), (randn(3),)) == [("aliasing", "output")]
    assert found(lambda x: (x + 0, kept), lambda x: (x * 1, kept), (randn(3),)) == []


def test_a_parameter_may_be_called_output():
    assert found(lambda output: output.add_(1) * 0, lambda x: x.add_(2) * 0, (randn(3),)) == [
        ("mutation", "output")
    ]


@pytest.mark.parametrize(
    ("start", "words"), [(0, "1 element past its end"), (-1, "1 element before its start")]
)
def test_guard_memory_catches_a_native_write_out_of_bounds(start, words):
    def copy(x):
        out = torch.empty_like(x)
        raw(out, 6, start)[:] = raw(x, 6, start)  # one guard onto another
        return out

    (finding,) = check_op(torch.clone, copy, (randn(5),)).findings
    assert (finding.kind, finding.tensor) == ("out-of-bounds write", "output")
    assert words in finding.message


def test_a_write_between_the_elements_of_a_view_is_caught():
    def clear(x):
        raw(x, 7)[:] = 0

    def reference(x):
        x.zero_()

    assert found(reference, clear, (randn(8)[::2],)) == [("out-of-bounds write", "x")]


def test_poison_catches_a_native_read_out_of_bounds_even_under_a_maximum():
    def largest(x):
        return torch.tensor(np.nanmax(raw(x, 6)))

    assert found(torch.amax, largest, (randn(5),)) == [("out-of-bounds read", "output")]


def test_a_right_native_kernel_passes_with_a_note_that_it_was_not_replayed():
    def double(x):
        out = torch.empty_like(x)
        raw(out, len(x))[:] = 2 * raw(x, len(x))
        return out

    result = check_op(lambda x: 2 * x, double, (randn(5),))
    assert result.ok, result
    assert "not replayed in a graph" in str(result)


def test_an_output_that_is_assumed_to_start_at_zero_is_caught():
    inputs = (torch.arange(4),)
    assert found(lambda x: x + 0, lambda x: torch.empty_like(x).add_(x), inputs) == [("unwritten", "output")]


def test_nondeterminism_within_the_tolerance_is_a_finding_unless_it_is_allowed():
    def jittery(x):
        return x * (1 + 2e-7 * torch.rand_like(x))

    assert found(torch.clone, jittery, (randn(99),)) == [("nondeterministic", "output")]
    assert found(torch.clone, jittery, (randn(99),), deterministic=False) == []


def test_a_candidate_that_is_right_only_at_its_first_call_is_caught():
    calls = itertools.count()
    stateful = lambda x: x + next(calls)  # noqa: E731
    assert found(torch.clone, stateful, (randn(3),), deterministic=False) == [("nondeterministic", "output")]


def test_what_the_reference_leaves_unwritten_is_not_compared():
    def padded(x, make=torch.empty, wrong=0):
        out = make(5)
        out[:3] = x + wrong
        return out

    assert found(padded, lambda x: padded(x, torch.ones), (randn(3),)) == []
    assert found(padded, lambda x: padded(x), (randn(3),)) == []
    assert found(padded, lambda x: padded(x, wrong=1), (randn(3),)) == [("value", "output")]


def test_a_reference_that_cannot_be_trusted_or_proves_nothing_is_unverified():
    calls, x = itertools.count(), (randn(9),)
    assert "another output each time" in reason(lambda x: x + next(calls), torch.clone, x)
    assert "all uninitialised" in reason(torch.empty_like, torch.clone, x)
    assert "random numbers" in reason(torch.rand_like, lambda x: 1 - torch.rand_like(x), x)
    assert "both sides raised" in reason(lambda x, y: x, lambda x, y: y, x)
    assert "nothing was compared" in reason(lambda: None, lambda: None)


def test_a_candidate_that_adds_a_host_read_is_unsafe_in_a_graph():
    def synchronising(x):
        return x / x.max().item()

    assert found(lambda x: x / x.max(), synchronising, (randn(5),)) == [("capture", None)]
    assert found(lambda x: x / x.max(), synchronising, (randn(5),), capture=False) == []


def test_replay_inputs_reach_what_made_up_values_do_not():
    def capped(x, count):
        return x * min(int(count), 1)

    def candidate(x, count):
        return capped(x, count)

    inputs = randn(4), torch.tensor(5)
    assert found(capped, candidate, inputs, on_host="count") == []
    given = randn(4), torch.tensor(0)
    assert found(capped, candidate, inputs, on_host="count", replay_inputs=given) == [("capture", "output")]


def test_an_argument_can_be_kept_on_the_host_while_the_others_move():
    from graphparity_modes.ops.arguments import Arguments
    from graphparity_modes.ops.guards import FIRST, Arena
    from graphparity_modes.ops.side import OpSide

    arguments = Arguments((randn(4, 6)[1:, ::2],), {"flag": torch.tensor([True])})
    side = OpSide("the candidate", print, torch.device("meta"), on_host=("flag",))
    placed = side.place(arguments, Arena(FIRST, guarded=False))
    assert (placed.args[0].device.type, placed.kwargs["flag"].device.type) == ("meta", "cpu")
    assert (placed.args[0].stride(), placed.args[0].storage_offset()) == ((6, 2), 6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA device")
def test_a_missing_device_is_unavailable():
    (check,) = check_op(torch.relu, torch.relu, (randn(3),), device="cuda").checks
    assert (check.verdict, check.unavailable) == (Verdict.UNVERIFIED, True)


def test_the_asserting_twin_raises_the_report_and_json_holds_it_whole(tmp_path):
    with pytest.raises(ParityError, match="MISMATCH  relu  abs  float32\n  output: wrong values") as raised:
        assert_op(torch.relu, torch.abs, (randn(9),), atol=0, rtol=0)
    write_json(tmp_path / "result.json", raised.value.result)
    assert read_result(tmp_path / "result.json").findings == raised.value.result.findings
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "mismatch"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"reference": 3}, "the reference must be a callable"),
        ({"candidate": None}, "the candidate must be a callable or a mode"),
        ({"candidate": torch.relu}, "its own reference"),
        ({"candidate": "eager"}, "its own reference"),
        ({"candidate": "compiel"}, "did you mean 'compile'"),
        ({"candidate": "ngram"}, "needs a whole model"),
        ({"candidate": "graph(sizes=[2])"}, "no batch to pad"),
        ({"inputs": {"x": 1}}, "inputs must be a tuple"),
        ({"inputs": "absent.safetensors"}, "there is no file"),
        ({"inputs": (torch.empty(2, device="meta"),)}, "meta device"),
        ({"kwargs": [1]}, "kwargs must map"),
        ({"on_host": "flag"}, "unknown on_host tensor 'flag'"),
        ({"atol": -1}, "atol must be a finite number"),
        ({"rtoll": 1}, "did you mean 'rtol'"),
        ({"device": "gpu"}, "unknown device"),
        ({"replay_inputs": (torch.ones(9),)}, "only in the tensors' values"),
    ],
)
def test_a_wrong_request_gets_one_line_that_names_the_fix(change, words):
    request = {"reference": torch.relu, "candidate": torch.abs, "inputs": (torch.ones(2),)} | change
    with pytest.raises(UsageError, match=words) as raised:
        check_op(**request)
    assert "\n" not in str(raised.value)


class Box:
    def __init__(self, content):
        self.content = content


def test_an_array_inside_an_object_is_compared():
    wrong = found(lambda x: Box(x.numpy() + 1), lambda x: Box(x.numpy() + 2), (randn(3),))
    assert wrong == [("value", "output.content")]


@pytest.mark.parametrize("wrap", [Box, lambda number: (number for _ in "a")], ids=["object", "generator"])
def test_an_output_that_cannot_be_looked_into_is_no_pass(wrap):
    assert "cannot be looked into" in reason(lambda x: wrap(1), lambda x: wrap(2), (randn(3),))


def test_a_handle_beside_compared_work_passes_with_a_note():
    result = assert_op(lambda x: Box(x.add_(1).ndim), lambda x: Box(x.sub_(-1).ndim), (randn(3),))
    assert "only its type was compared: output is a Box" in result.checks[0].notes


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        (lambda x: None, lambda x: None, "neither side returned anything"),
        (lambda x: [], lambda x: (), "neither side returned anything"),
        (lambda x: x[:0] * 2, lambda x: x[:0] * 3, "output has no elements"),
        (lambda x: (x - 10).log(), lambda x: (x - 20).sqrt(), "output is all NaN"),
        (lambda x: x.sub_(10).log_().shape, lambda x: x.sub_(20).sqrt_().shape, "x is all NaN"),
    ],
)
def test_sides_that_agree_on_nothing_at_all_do_not_pass(reference, candidate, words):
    assert words in reason(reference, candidate, (randn(3),))


def test_one_void_output_beside_a_real_one_gets_a_note():
    result = assert_op(lambda x: (-x, x / 0 * 0), lambda x: (0 - x, (x - 9).log()), (randn(3),))
    assert result.checks[0].notes == ("output[1] is all NaN on both sides",)


def test_a_candidate_that_falls_back_from_a_missing_extension_is_unverified():
    def candidate(x):
        try:
            import fused_extension
        except ImportError:
            return x + x
        return fused_extension.double(x)

    (found,) = check_op(lambda x: 2 * x, candidate, (torch.linspace(-1, 1, 8),)).checks
    assert found.verdict == "unverified" and "No module named 'fused_extension'" in found.reasons[0]


def test_an_import_that_failed_before_the_check_counts_against_the_code_that_asks_about_it():
    import guarded_kernel

    double, unrelated = (
        check_op(lambda x: 2 * x, candidate, (torch.linspace(-1, 1, 8),)).checks[0]
        for candidate in (guarded_kernel.double, guarded_kernel.unrelated)
    )
    assert unrelated.ok and "a failed import of fused_extension at guarded_kernel.py:4" in double.reasons[0]
