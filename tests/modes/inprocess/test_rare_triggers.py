"""Faults that need a long run, a full chunk, or events that coincide."""

import pytest

from checking import MEMO
from graphparity import check
from graphparity.audit import run_audit
from graphparity.base.periods import period_in_code
from graphparity.checks.api import make_case
from graphparity.mode import parse_mode
from graphparity.runner import Facts
from graphparity.workloads.build import build_workload
from graphparity.workloads.shapes import aim


@pytest.mark.slow
def test_the_default_workload_outlasts_a_period_in_the_patch_s_code():
    assert period_in_code("rare_faults:rebalancing") == 1500
    assert check("tiny:llama,layers=1", 'patch("rare_faults:rebalancing")').verdict == "mismatch"


def test_two_rows_cross_a_block_s_edge_in_the_step_in_which_a_request_arrives():
    case = make_case("tiny:llama,layers=1", "serve", effort="quick")
    (trial,) = run_audit(case, ["arrival-hides-second-new-block"], memo=MEMO, with_fixed_rule=False).trials
    assert trial.measured == "caught"


@pytest.mark.parametrize("spec", ["vllm(max_num_batched_tokens=3000)", 'llamacpp("a.gguf", args="-ub 3000")'])
def test_an_engine_gets_a_full_chunk_and_a_short_tail_by_default(spec):
    case, facts = make_case("a/model", spec), Facts(1000, 8192, weight_count=10**9)
    workload = build_workload(
        case, aim(parse_mode(spec).traits), facts, lambda texts: [list(x.encode()) for x in texts]
    )
    assert any(3000 < len(request.prompt) <= 3016 for request in workload.requests)


def test_a_pass_lists_the_lines_of_a_patch_that_never_ran():
    (found,) = check(
        "tiny:llama,layers=1", 'patch("rare_faults:rebalancing")', prompts=["The sea"], steps=2
    ).checks
    assert found.ok and any("rare_faults.py" in note and "never ran" in note for note in found.notes), found


def test_an_edited_period_is_read_again(tmp_path, monkeypatch):
    (source := tmp_path / "edited_period.py").write_text("INTERVAL = 100\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert period_in_code("edited_period:patch") == 100
    source.write_text("INTERVAL = 900\n")
    assert period_in_code("edited_period:patch") == 900
