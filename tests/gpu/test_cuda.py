"""The paths that only a GPU has. Offline, on tiny models."""

import pytest
import torch

from checking import patch, places, reasons, small_check
from graphparity import check
from graphparity.api import make_case
from graphparity.audit.trials import run_audit
from graphparity.reports.audit_text import render_audit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_cuda_graphs_pass_on_the_default_workload(dtype):
    result = check("tiny:mistral", "graph", device="cuda", dtype=dtype, twin=False)
    assert result.ok, result
    assert result.checks[0].evidence["graph"]["recorder"] == "torch.cuda.CUDAGraph"
    assert result.checks[0].provenance["tf32"] is False


@pytest.mark.parametrize("mode", ["compile", "compile+graph(sizes=[4])", 'compile(mode="reduce-overhead")'])
def test_inductor_s_triton_kernels_pass(mode):
    result = small_check(mode, device="cuda")
    assert result.ok, result


def test_a_python_value_is_frozen_in_a_cuda_graph():
    assert places(small_check(f"{patch('gain_set_by_prefill')}+graph", device="cuda"))[0] == (0, 1)


def test_reading_on_the_host_during_capture_is_unverified():
    assert "captur" in reasons(small_check(f"{patch('reads_on_host')}+graph", device="cuda"))


def test_the_audit_catches_faults_in_real_replays_and_raises_no_alarm():
    names = ["stale-padding", "frozen-length", "output-overwritten", "unfused-attention"]
    audit = run_audit(make_case("tiny:llama", "graph", device="cuda"), names)
    assert (audit.verdict, len(audit.applicable(harmless=False))) == ("pass", 3), render_audit(audit)
