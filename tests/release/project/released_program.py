"""Every call that the manual of release e2926fc names, as pytest tests. Never edit it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from released_code import score, shifted_softmax, softmax

from graphparity import (
    LONG_PROMPTS,
    SHORT_PROMPTS,
    LLMTestCase,
    ParityError,
    Result,
    UsageError,
    Verdict,
    check,
    check_workload,
    compare_logprobs,
    compare_outputs,
    compare_scorers,
    errors,
)
from graphparity.ops import assert_op, check_op, dtypes, load_inputs, save_inputs, sizes, tensors

MODEL = "tiny:llama,layers=1"
SMALL = {"prompts": ["The sea", "def"], "steps": 3}
WRONG = 'patch("released_code:scale_norm")'


def test_check(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("The sea\n")
    result = check(MODEL, mode="graph", prompts=Path(file), steps=3, env={"RELEASED": "1"}, seed=1, top_k=5)
    assert isinstance(result, Result) and result.ok and result.verdict is Verdict.PASS and not result.findings
    assert check(LLMTestCase("tiny:llama", ["Seven"], golden_answers=["df"]), mode="graph").assert_ok()
    with pytest.raises(ParityError) as raised:
        check(MODEL, WRONG, **SMALL).assert_ok()
    assert raised.value.result.checks[0].findings[0].request == 0 and "MISMATCH" in str(raised.value)
    with pytest.raises(UsageError):
        check(MODEL, "eager")
    assert errors.UsageError is UsageError and errors.ParityError is ParityError


def test_check_workload():
    batches = json.loads(Path("result.json").read_text())["checks"][0]["workload"]["batches"]
    assert check_workload(MODEL, WRONG, batches).verdict == "mismatch"


def test_helpers():
    assert len(LONG_PROMPTS[0]) > len(SHORT_PROMPTS[0])
    assert compare_logprobs({"model": MODEL, "cudagraph_capture_sizes": [4, 8]}, SHORT_PROMPTS, atol=0.01).ok
    assert compare_scorers(MODEL, scorer=score, batch_sizes=[2], proposal_lengths=[2]).ok

    def outputs():
        top = {5: SimpleNamespace(logprob=-0.1), 6: SimpleNamespace(logprob=-3.0)}
        completion = SimpleNamespace(token_ids=[5, 5], logprobs=[top, top])
        return [SimpleNamespace(prompt_token_ids=[1, 2], outputs=[completion])]

    assert compare_outputs(outputs(), outputs(), atol=0.0689, waive_evidence=True).ok


def test_ops(tmp_path):
    (x,), kwargs = load_inputs("inputs.safetensors")
    assert x.stride() == (1, 3) and x[1, 0] == 0.25 and kwargs == {}
    save_inputs(tmp_path / "again.safetensors", (x,))
    assert_op(softmax, shifted_softmax, tmp_path / "again.safetensors")
    drawn = tensors(sizes(1, 9, block=4), dtype=dtypes(torch.float32), layouts=["contiguous"])
    assert not check_op(torch.sum, lambda x: x[:4].sum(), (drawn,), examples=20).ok


def test_own_parts():
    result = check(MODEL, ["halves+graph", "halves(share=0.6)", "halves(doubtful=True)", "counted"], **SMALL)
    assert [each.verdict for each in result.checks] == ["pass", "mismatch", "unverified", "pass"]
    assert result.checks[0].evidence["halves"]["calls"] and result.checks[3].evidence["counted"]["batches"]
    assert check(MODEL, "halves", dtype="float16", **SMALL).checks[0].unavailable
    with pytest.raises(UsageError, match="takes no loop"):
        check(MODEL, "halves+counted")


def test_own_engine():
    modes = ["counting(fast=True)", "counting(fast=True, stride=2)"]
    result = check("anything", modes, reference="counting", atol=0.01, top_k=2, **SMALL)
    assert [each.verdict for each in result.checks] == ["pass", "mismatch"]


@pytest.mark.parity(models=[MODEL], modes=["graph"], dtypes=["float32"], **SMALL)
def test_plugin(parity):
    assert (parity.model, parity.mode, parity.dtype) == (MODEL, "graph", "float32")
    parity.record(parity.check())
    assert not parity.run(mode=WRONG).ok
    parity.golden(name="plugin")
    x = torch.linspace(-1, 1, 6).view(2, 3)
    parity.check_op(softmax, shifted_softmax, (x,))
    parity.golden_op(softmax, shifted_softmax, (x,), name="plugin-op")
