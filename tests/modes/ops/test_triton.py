import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton.language as tl

import op_kernels as kernels
from graphparity import UsageError
from graphparity.ops import check_op, load_inputs, sizes, tensors
from graphparity.results.check import Verdict

HALVES = [(torch.float16, tl.float16), (torch.bfloat16, tl.bfloat16)]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(*arguments, **options):
    """On the interpreter even beside a GPU, and without the seconds that compiling takes."""
    return check_op(*arguments, **{"device": "cpu", "gpu_compile": False, **options})


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_a_right_kernel_passes_and_the_result_says_what_ran_it():
    result = check(kernels.scale, kernels.scaling(), (randn(74)[::2], 1.5), gpu_compile=True)
    assert result.ok, result
    evidence = result.checks[0].evidence
    assert evidence["triton"] == {
        "kernels": ["scale_kernel"],
        "run_by": "the interpreter",
        "compiled_for": "sm_90",
    }
    assert evidence["graph"]["replays"] == 2


def test_a_missing_tail_mask_is_caught_off_the_block_and_so_by_exploring():
    assert check(kernels.scale, kernels.scaling("no tail mask"), (randn(32), 2.0), explore=False).ok
    assert kinds(check(kernels.scale, kernels.scaling("no tail mask"), (randn(32), 2.0))) == [
        "out-of-bounds read"
    ]
    (finding,) = check(kernels.scale, kernels.scaling("no tail mask"), (randn(37), 2.0)).findings
    assert (finding.kind, finding.tensor) == ("out-of-bounds read", "x")
    assert "program [2, 0, 0] of scale_kernel reads x at offset 37" in finding.message


def test_a_write_one_element_past_the_end_is_caught():
    (finding,) = check(kernels.scale, kernels.scaling("one past the end"), (randn(37), 2.0)).findings
    assert finding.kind == "out-of-bounds write"
    assert "writes out at offset 37, past the end" in finding.message


def test_a_launcher_that_swallows_the_fault_and_falls_back_still_fails():
    def forgiving(x, factor):
        try:
            return kernels.scaling("one past the end")(x, factor)
        except Exception:
            return x * factor

    assert kinds(check(kernels.scale, forgiving, (randn(37), 2.0))) == ["out-of-bounds write"]


def test_an_ignored_stride_is_caught():
    result = check(kernels.scale, kernels.scaling("ignored stride"), (randn(40)[::2], 2.0))
    assert kinds(result) == ["out-of-bounds read", "value"]


def test_an_unwritten_output_is_named_with_its_index():
    (finding,) = check(kernels.scale, kernels.scaling("last unwritten"), (randn(20), 2.0)).findings
    assert (finding.kind, finding.tensor, finding.index, finding.count) == ("unwritten", "output", (19,), 1)


def test_a_wrong_update_of_an_argument_that_is_not_returned_is_caught_by_name():
    inputs = torch.tensor([5, 6, 7]), torch.tensor([2, 0, 1])
    assert check(kernels.advance, kernels.advancing(), inputs).ok
    (finding,) = check(kernels.advance, kernels.advancing("wrong update"), inputs).findings
    assert (finding.kind, finding.tensor, finding.index) == ("mutation", "positions", (1,))
    assert (finding.expected, finding.actual) == ("6", "7")


def test_an_int64_above_2_to_the_53_that_is_off_by_one_is_caught():
    inputs = torch.tensor([1, 2**53]), torch.tensor([1, 1])
    (finding,) = check(kernels.advance, kernels.advancing("through float64"), inputs).findings
    assert (int(finding.expected), int(finding.actual)) == (2**53 + 1, 2**53)


@pytest.mark.parametrize(("dtype", "half"), [HALVES[0], pytest.param(*HALVES[1], marks=pytest.mark.long)])
def test_accumulation_in_half_precision_is_caught(dtype, half):
    inputs = (randn(8, 4096, dtype=dtype),)
    assert check(kernels.row_sum, kernels.summing(tl.float32), inputs, capture=False).ok
    assert kinds(check(kernels.row_sum, kernels.summing(half), inputs)) in (["value"], ["precision"])


def test_a_host_value_frozen_at_capture_is_caught():
    inputs = randn(20), torch.tensor(1.5)
    assert check(kernels.scale, kernels.scaling(), inputs, on_host="factor", capture=False).ok
    (finding,) = check(kernels.scale, kernels.scaling(), inputs, on_host="factor").findings
    assert (finding.kind, finding.tensor) == ("capture", "output")
    assert "replayed with new values" in finding.message


def test_a_launcher_that_reads_a_device_tensor_cannot_be_captured():
    (finding,) = check(kernels.scale, kernels.scaling(), (randn(20), torch.tensor(1.5))).findings
    assert finding.kind == "capture"
    assert "as .item() does" in finding.message


def test_a_host_value_frozen_inside_a_library_op_is_caught_too():
    @torch.library.custom_op("graphparity_tests::frozen_scale", mutates_args=())
    def frozen_scale(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return kernels.scaling()(x, factor)

    inputs = randn(20), torch.tensor(1.5)
    assert kinds(check(kernels.scale, frozen_scale, inputs, on_host="factor")) == ["capture"]
    assert kinds(check(kernels.scale, frozen_scale, inputs)) == ["capture"]


def test_a_triton_op_passes_opcheck():
    @torch.library.triton_op("graphparity_tests::triton_scale", mutates_args=())
    def triton_scale(x: torch.Tensor, factor: float) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernels.scale_kernel)[((len(x) + 15) // 16,)](
            x, out, x.numel(), 1, factor, "", 16
        )
        return out

    result = check(kernels.scale, triton_scale, (randn(20), 1.5))
    assert result.ok, result
    assert "opcheck" in result.checks[0].evidence


def test_a_kernel_without_its_launcher_is_refused():
    with pytest.raises(UsageError, match="pass the function that launches it"):
        check(kernels.scale, kernels.scale_kernel, (randn(8), 2.0))


def test_a_kernel_that_only_interprets_is_noticed():
    assert check(lambda x: 2 * x, kernels.double_only_interpreted, (randn(8),)).ok
    (finding,) = check(
        lambda x: 2 * x, kernels.double_only_interpreted, (randn(8),), gpu_compile=True
    ).findings
    assert finding.kind == "gpu compile"
    assert "total" in finding.message


def test_a_kernel_that_only_compiles_is_unverified():
    result = check(lambda x: 2 * x, kernels.double_in_assembly, (randn(8),))
    assert result.verdict is Verdict.UNVERIFIED
    assert "interpreter cannot run assembly_kernel" in result.checks[0].reasons[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_autotuned_matmul_passes_in_each_dtype(dtype):
    inputs = randn(16, 96, dtype=dtype), randn(96, 16, dtype=dtype)
    result = check(torch.matmul, kernels.matmul, inputs, valid=kernels.fills_whole_tiles)
    assert result.ok, result
    assert result.checks[0].evidence["triton"]["autotuning_configs"] == 2


def test_the_autotuning_config_that_fails_is_named():
    inputs = randn(16, 48), randn(48, 16)  # a depth of 32 runs past the end
    (finding,) = check(torch.matmul, kernels.matmul, inputs).findings
    assert finding.kind == "out-of-bounds read"
    assert finding.message.startswith("with matmul_kernel's config (DEPTH=32,")


def test_a_config_that_an_autotuner_would_pass_over_is_no_fault():
    result = check(lambda x: 2 * x, kernels.tuned_double, (randn(24),), explore=False)
    assert result.ok, result
    assert "cannot use the config BLOCK=16" in str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_is_interpreted_however_it_is_imported(dtype):
    x = randn(16, dtype=dtype)
    options = {"gpu_compile": dtype is torch.float32, "valid": lambda x: len(x) == 16}  # it has no mask
    assert check(kernels.special, kernels.through_libdevice(), (x,), **options).ok
    assert kinds(check(kernels.special, kernels.through_libdevice("erfc"), (x,))) == ["value"]


@pytest.mark.parametrize(
    ("fault", "dtype", "words"),
    [
        ("no stand-in", torch.float32, "no stand-in for libdevice's add_rz"),
        ("", torch.float16, "libdevice's tanh takes no fp16; cast to float32"),
    ],
)
def test_a_libdevice_call_that_cannot_be_run_says_why(fault, dtype, words):
    result = check(kernels.special, kernels.through_libdevice(fault), (randn(16, dtype=dtype),))
    assert result.verdict is Verdict.UNVERIFIED
    assert words in result.checks[0].reasons[0]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("", []), ("one past the end", ["out-of-bounds write"]), ("last unwritten", ["unwritten"])],
)
def test_a_kernel_in_a_backward_is_held_to_its_memory(fault, expected):
    result = check(kernels.scale, kernels.trainable_scaling(fault), (randn(20).requires_grad_(), 1.5))
    assert kinds(result) == expected and result.ok == (not expected), result


def test_a_backward_kernel_that_ignores_the_upstream_gradient_s_stride_is_caught():
    result = check(
        kernels.scale, kernels.trainable_scaling("ignored stride"), (randn(20).requires_grad_(), 1.5)
    )
    assert result.findings[0].message.startswith("with an upstream gradient that is strided")


def test_a_kernel_with_no_backward_is_unverified_even_in_place():
    def double(x):
        kernels.scale_kernel[(1,)](x, x, len(x), 1, 2.0, "", 16)
        return x

    result = check(lambda x: x.mul_(2), double, (randn(9).requires_grad_(),))
    assert result.verdict is Verdict.UNVERIFIED and "the candidate has no backward" in str(result), result


def test_the_interpreter_rounds_bfloat16_as_torch_does():
    assert check(kernels.scale, kernels.scaling(), (randn(500, dtype=torch.bfloat16), 1.7), rtol=0, atol=0).ok


def test_a_failure_shrinks_to_the_smallest_input_which_is_saved_and_replayed(tmp_path):
    path, faulty = tmp_path / "failure.safetensors", kernels.scaling("ignored stride")
    result = check(kernels.scale, faulty, (tensors(sizes(0, 99, block=16)), 2.0), save=path, capture=False)
    assert "smallest failing input: x = float32[2] with strides [2], factor = 2.0" in str(result)
    (x, _), _ = load_inputs(path)
    assert (x.shape, x.stride()) == ((2,), (2,))
    assert check(kernels.scale, faulty, path).findings == result.findings
    assert check(kernels.scale, kernels.scaling(), path).ok


def test_triton_is_left_as_it_was():
    from triton.runtime.jit import JITFunction

    before = dict(vars(JITFunction)), dict(vars(tl)), dict(vars(tl.core)), set(vars(kernels))
    assert check(kernels.row_sum, kernels.summing(tl.float32), (randn(2, 70),)).ok
    assert before == (dict(vars(JITFunction)), dict(vars(tl)), dict(vars(tl.core)), set(vars(kernels)))


@pytest.mark.slow
def test_kernels_defined_under_triton_interpret_are_compiled_and_replayed_as_well():
    script = f"""
import sys, torch, triton.language as tl, op_kernels as kernels
from graphparity.ops import check_op
print(check_op(kernels.row_sum, kernels.summing(tl.float32), (torch.randn(2, 70),)))
sys.path.append({str(Path(__file__).parents[3] / "examples" / "kernels")!r})
import draft_preprocess as draft
options = dict(max_draft_tokens=3, drop_first_token=True, prefill_elsewhere=False)
assert check_op(draft.preprocess, draft.fused_preprocess, draft.make_inputs(), options).ok
print(check_op(lambda x: 2 * x, kernels.double_only_interpreted, (torch.randn(8),)))
"""
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=False)
    for words in ("PASS  row_sum", "compiled for sm_90", "replays 2", "Loop-carried variable total"):
        assert words in ran.stdout, ran.stdout + ran.stderr
