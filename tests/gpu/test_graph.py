"""Whole models under torch.cuda.CUDAGraph."""

from functools import partial

import pytest
import torch

import checking as on_cpu
from checking import places, reasons
from gpu.suite import DEVICE, DTYPES, MARKS, ON_GPU, RECORDER, checking, given, patch, unrehearsed
from graphparity import check

pytestmark = MARKS

PADDED = "graph(sizes=[4])"
REPETITIVE = {"prompts": ["The tide goes out twice", "def f(x):", "one two one two one"], "steps": 32}


@given(**{dtype: partial(check, "tiny:mistral", "graph", device=DEVICE, dtype=dtype) for dtype in DTYPES})
def test_every_bucket_is_replayed_on_the_default_workload_and_in_the_twin(outcome):
    assert outcome.ok, outcome
    assert outcome.checks[-1].dtype == "float32"
    for evidence in (found.evidence["graph"] for found in outcome.checks):
        assert evidence["recorder"] == RECORDER and all(evidence["replays"].values())


@given(
    eager_attention=checking(PADDED, "tiny:bloom"),
    convolution=checking(PADDED, "tiny:lfm2"),
    grouped_experts=checking(PADDED, "tiny:mixtral", dtype="bfloat16"),
    batched_experts=checking(f"{patch('batched_experts')}+{PADDED}", "tiny:mixtral"),
    triton_kernel=checking(f'patch("rms_norm:use_in_model")+{PADDED}', dtype="bfloat16", twin=True),
    exported=checking(f"export+{PADDED}", "tiny:llama,layers=1"),
    speculation=checking(f'draft(model="tiny:llama,layers=2", k=3)+{PADDED}', **REPETITIVE),
)
def test_a_step_is_captured_and_passes(outcome):
    assert outcome.ok, outcome
    assert all(found.evidence["graph"]["padded"] for found in outcome.checks)


@given(checking(f"{on_cpu.patch('gain_set_by_prefill')}+graph"))
def test_a_python_value_is_frozen_at_capture(outcome):
    assert places(outcome) == [(request, step) for request in range(3) for step in range(1, 6)]


@given(checking(f'patch("op_patches:wrong_epsilon")+{PADDED}'))
def test_a_wrong_triton_kernel_is_found_inside_a_model(outcome):
    assert outcome.verdict == "mismatch", outcome


@given(checking(f"{on_cpu.patch('reads_on_host')}+graph"))
def test_reading_on_the_host_during_capture_is_unverified(outcome):
    assert "as .item() does" in reasons(outcome)


@unrehearsed
@given(copy_from_host=checking(f"{patch('copy_from_host')}+{PADDED}"))
def test_a_step_that_copies_to_or_from_the_host_is_unverified(outcome):
    assert "waits for the device" in reasons(outcome)


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="it needs two GPUs")
@given(checking(["tp(size=2)", f"tp(size=2)+{PADDED}"]))
def test_two_ranks_pass_alone_and_inside_a_graph(outcome):
    assert outcome.ok, outcome
    assert outcome.checks[0].evidence["tp"]["backend"] == ("nccl" if ON_GPU else "gloo")
