"""The model meets what production shows it: absent masks, wide batches, edge ids and scored prompts."""

import pytest

from checking import TRACED, patch, small_check
from graphparity import check, check_workload
from graphparity.audit import run_audit
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity_modes.inprocess.executor import Layout

ONE_LAYER = "tiny:llama,layers=1"
SCORED = [{"scored": True, "requests": [{"prompt": [5, 6, 7, 8][:n], "steps": 1} for n in (1, 3, 4)]}]


def test_the_default_workload_catches_each_fault_that_a_tidy_one_hides():
    names = [
        "causality-forgotten",
        "second-row-tile-skipped",
        "last-embedding-unread",
        "first-id-taken-for-padding",
        "prompt-scores-unwritten",
        "far-row-rescales-near-ones",
    ]
    audit = run_audit(make_case("tiny:mistral,layers=2", "graph", steps=4), [*names, "own-causal-mask"])
    found = {trial.change.name: str(trial.measured) for trial in audit.trials}
    assert found == dict.fromkeys(names, "caught") | {"own-causal-mask": "quiet"}


def test_a_kernel_that_takes_no_mask_passes_on_unpadded_batches():
    small_check('patch("reach_patches:maskless_attention")', batch_size=1).assert_ok()


def test_shifted_decode_tokens_are_found_with_a_top_k_of_1():
    assert small_check('inject("decode-logits-shifted")', top_k=1, atol=0.0689).verdict == "mismatch"


def test_a_rotary_table_chosen_for_a_whole_call_is_found():
    result = check("reach_patches:two_table_llama", 'patch("reach_patches:one_table_for_a_call")')
    assert result.verdict == "mismatch"
    assert "rows on both sides of the config's 300" in result.checks[0].coverage.reached


def test_transformers_own_long_rope_is_tried_on_far_rows_alone():
    modes = ['inject("split-matmul")', 'patch("reach_patches:long_table_forgotten")']
    right, wrong = check("reach_patches:long_rope_phi", modes, steps=2).checks
    assert (right.verdict, wrong.verdict) == ("pass", "mismatch")
    assert "rows on both sides of the config's 4096" in right.coverage.missed


def test_a_wrong_prompt_score_is_reported_with_its_position():
    result = check_workload(ONE_LAYER, 'inject("prompt-scores-unwritten")', SCORED)
    placed = [(f.kind, f.place.rpartition(", ")[2]) for f in result.findings if f.kind != "drift"]
    assert placed == [("prompt-logprob", f"the scores at prompt position {n}") for n in (0, 2)]


@pytest.mark.parametrize(("effort", "verdict"), [("default", "unverified"), ("thorough", "pass")])
def test_prompts_are_scored_through_a_compiler_only_when_thorough(effort, verdict):
    assert check_workload(ONE_LAYER, TRACED, SCORED, effort=effort).verdict == verdict


def test_scored_positions_get_the_numbers_of_their_own_prefills():
    plain = [{"requests": SCORED[0]["requests"]}]
    tables = [
        check_workload(ONE_LAYER, patch("times_one"), b).assert_ok().checks[0].steps for b in (SCORED, plain)
    ]
    for scored, alone in zip(*(table.tokens for table in tables), strict=True):
        assert scored.candidate.logprobs == pytest.approx(alone.candidate.logprobs, abs=1e-4)


def test_a_wide_batch_leaves_the_first_and_last_slots_in_constant_use():
    layout = Layout.of(Workload(tuple(Batch((Request((1,), 2),) * size) for size in (3, 65, 3))), 2048)
    assert [sorted(slots) for slots in layout.slots] == [[0, 1, 64], list(range(65)), [0, 1, 64]]


def test_a_compiled_mode_too_is_shown_a_prompt_with_no_mask():
    result = check("tiny:llama,layers=2", f'inject("causality-forgotten")+{TRACED}', effort="quick", steps=1)
    assert result.findings[0].kind == "prompt-logprob"
