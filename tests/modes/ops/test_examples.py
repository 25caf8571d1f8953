"""The worked examples, as their own tests run them, and with faults put in."""

import importlib
from pathlib import Path

import pytest

from graphparity import Verdict, check
from graphparity.ops import check_op

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples" / "kernels"
OPTIONS = {"max_draft_tokens": 3, "drop_first_token": True, "prefill_elsewhere": False}


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def draft():
    return importlib.import_module("draft_preprocess")


@pytest.mark.parametrize("drop_first_token", [False, True])
@pytest.mark.parametrize("prefill_elsewhere", [False, True])
def test_the_draft_step_passes_its_own_test(drop_first_token, prefill_elsewhere):
    own = importlib.import_module("test_draft_preprocess")
    own.test_the_kernel_updates_every_buffer_as_its_reference_does(drop_first_token, prefill_elsewhere)


def test_the_draft_step_s_inputs_reach_every_branch(draft):
    _, counts, stopped, blocked, prefill, *_ = draft.make_inputs()
    running = ~stopped & ~blocked
    assert len(counts) == 10
    assert all(
        rows.any()
        for rows in (stopped, blocked & ~stopped, running & (prefill > 0), running & (prefill == 0))
    )


def test_the_host_flag_is_compared_when_no_row_runs(draft):
    def never_lowers_the_flag(*tensors, **options):
        draft.fused_preprocess(*tensors[:-1], tensors[-1].clone(), **options)

    inputs = draft.make_inputs()
    inputs[2].fill_(True), inputs[-1].fill_(True)
    options = {"on_host": "anyone_running", "gpu_compile": False}
    assert check_op(draft.preprocess, draft.fused_preprocess, inputs, OPTIONS, **options).ok
    (finding,) = check_op(draft.preprocess, never_lowers_the_flag, inputs, OPTIONS, **options).findings
    assert (finding.kind, finding.tensor) == ("mutation", "anyone_running")


@pytest.mark.long
def test_the_rms_norm_passes_its_own_test():
    importlib.import_module("test_rms_norm").test_the_kernel_is_its_reference()


def test_the_manual_shows_that_whole_test_in_under_15_lines():
    source = (EXAMPLES / "test_rms_norm.py").read_text()
    assert source in (ROOT / "docs" / "ops.md").read_text()
    assert len(source.splitlines()) < 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "dtype", "verdict"),
    [
        ('patch("rms_norm:use_in_model")', "bfloat16", Verdict.PASS),
        ('patch("rms_norm:use_in_model")+graph(sizes=[2])', "float32", Verdict.PASS),
        ('patch("op_patches:wrong_epsilon")+graph(sizes=[2])', "float32", Verdict.MISMATCH),
    ],
)
def test_the_rms_norm_is_checked_inside_a_whole_model(mode, dtype, verdict):
    result = check("tiny:llama", mode, dtype=dtype, twin=False, prompts=["Hello", "Hi"], steps=4)
    assert result.verdict is verdict, result
