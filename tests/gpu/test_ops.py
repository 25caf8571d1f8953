"""Ops on the GPU, against references on the CPU."""

from importlib import import_module

import pytest
import torch

from gpu.doubles import wrong_in_a_graph
from gpu.suite import DEVICE, DTYPES, MARKS, ON_GPU, RECORDER
from graphparity.ops import assert_op, check_op

pytestmark = MARKS

RUN_BY = "the GPU" if ON_GPU else "the interpreter"


@pytest.fixture
def kernels():
    return import_module("op_kernels")


def randn(*shape, dtype="float32"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))


def gated(x):
    return x.sigmoid() * x.softmax(-1)


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_a_backward_kernel_is_checked_on_the_device(kernels):
    inputs = (randn(37).requires_grad_(), 2.0)
    assert_op(kernels.scale, kernels.trainable_scaling(), inputs, device=DEVICE, gradients=True)
    faulty = kernels.trainable_scaling("last unwritten")
    assert kinds(check_op(kernels.scale, faulty, inputs, device=DEVICE)) == ["unwritten"]


def test_every_autotuning_config_is_run_on_the_device(kernels):
    inputs = randn(16, 96), randn(96, 16)
    result = assert_op(torch.matmul, kernels.matmul, inputs, device=DEVICE, valid=kernels.fills_whole_tiles)
    assert result.checks[0].evidence["triton"]["autotuning_configs"] == 2


def test_a_sampler_on_the_device_draws_as_the_cpu_s_does_and_anew_in_each_replay():
    def coin(chances):
        return torch.rand_like(chances) < chances

    inputs = (torch.full((256,), 0.6),)
    assert_op(coin, lambda x: 1 - torch.rand_like(x) < x, inputs, device=DEVICE, random=True)
    assert kinds(check_op(coin, lambda x: coin(x + 0.03), inputs, device=DEVICE, random=True)) == [
        "distribution"
    ]


def test_the_rms_norm_passes_its_own_test():
    import_module("test_rms_norm").test_the_kernel_is_its_reference()


@pytest.mark.parametrize("drop_first_token", [False, True])
@pytest.mark.parametrize("prefill_elsewhere", [False, True])
def test_the_draft_step_passes_its_own_test_with_its_flag_on_the_host(drop_first_token, prefill_elsewhere):
    own = import_module("test_draft_preprocess")
    own.test_the_kernel_updates_every_buffer_as_its_reference_does(drop_first_token, prefill_elsewhere)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_kernel_goes_to_the_gpu_and_into_a_graph_though_its_inputs_are_on_the_cpu(dtype):
    example = import_module("rms_norm")
    inputs = (randn(5, 100, dtype=dtype), randn(100, dtype=dtype), 1e-6)
    evidence = assert_op(example.rms_norm, example.fused_rms_norm, inputs).checks[0].evidence
    assert (evidence["call"]["device"], evidence["call"]["reference_device"]) == (DEVICE, "cpu")
    assert (evidence["triton"]["run_by"], evidence["graph"]["recorder"]) == (RUN_BY, RECORDER)
    assert evidence["graph"]["replays"] == 2


@pytest.mark.parametrize(
    ("fault", "kind"), [("one past the end", "out-of-bounds write"), ("last unwritten", "unwritten")]
)
def test_guards_and_poison_find_a_kernel_s_faults_of_memory(kernels, fault, kind):
    assert kinds(check_op(kernels.scale, kernels.scaling(fault), (randn(37), 2.0), device=DEVICE)) == [kind]


def test_a_value_on_the_host_is_frozen_in_a_graph(kernels):
    inputs = (randn(20), torch.tensor(1.5))
    result = check_op(kernels.scale, kernels.scaling(), inputs, device=DEVICE, on_host="factor")
    assert kinds(result) == ["capture"]


def test_a_capture_that_reads_on_the_host_is_a_finding_and_leaves_the_process_sound(kernels):
    result = check_op(kernels.scale, kernels.scaling(), (randn(20), torch.tensor(1.5)), device=DEVICE)
    assert kinds(result) == ["capture"] and "as .item() does" in result.findings[0].message
    assert torch.rand(2, device=DEVICE).isfinite().all()
    assert_op(kernels.scale, kernels.scaling(), (randn(20), 1.5), device=DEVICE)


def test_code_that_reads_on_the_host_as_its_reference_does_is_not_blamed():
    result = assert_op(lambda x: x / x.max().item(), lambda x: x.div(x.max().item()), randn(8).to(DEVICE))
    assert result.checks[0].notes[0].startswith("not replayed in a graph")


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_op_is_compiled_and_captured(dtype):
    assert_op(gated, "compile+graph", randn(4, 100, dtype=dtype), device=DEVICE)


@pytest.mark.parametrize("setting", ['mode="reduce-overhead"', 'mode="max-autotune"', 'backend="cudagraphs"'])
def test_an_op_s_compared_calls_are_replays_of_torch_compile_s_own_graph(setting):
    if "cudagraphs" in setting and not ON_GPU:
        pytest.skip("a CPU has nothing like it")
    result = assert_op(gated, f"compile({setting})", randn(4, 100), device=DEVICE)
    replayed = {"replayed": 2, "recorded": 1, "warmed_up": 1, "skipped": 0}
    assert (result.checks[0].evidence["compile"]["cuda_graphs"] == replayed) is ON_GPU, result


def test_an_op_that_is_wrong_only_in_a_graph_is_found():
    result = check_op(
        lambda x: wrong_in_a_graph(x + 1), 'compile(mode="reduce-overhead")', randn(8).to(DEVICE)
    )
    assert result.verdict == ("mismatch" if ON_GPU else "pass"), result


def test_an_op_whose_cuda_graph_is_skipped_is_unverified():
    result = check_op(lambda x: x.mul_(2), 'compile(mode="reduce-overhead")', randn(8), device=DEVICE)
    assert result.verdict == ("unverified" if ON_GPU else "pass"), result
