import pytest

from checking import TRACED, patch, places, reasons, small_check
from graphparity import UsageError, check


def test_a_right_kernel_passes_with_proof_that_it_ran():
    result = small_check(patch("fused_norm"))
    assert result.ok, result
    assert "computing ops" in result.checks[0].evidence["patch"]["changed"][0]


def test_a_patch_that_changes_nothing_is_unverified():
    assert "changed nothing" in reasons(small_check(patch("nothing")))


def test_one_idle_patch_among_two_is_unverified():
    assert "user_code:nothing" in reasons(small_check(f"{patch('fused_norm')}+{patch('nothing')}"))


def test_a_position_off_by_one_in_decode_is_found_where_it_begins():
    result = small_check(patch("late_decode_position"))
    assert result.verdict == "mismatch"
    # Position 9 is fed at step 3 after 7 prompt tokens, at step 5 after 5, and never after 3.
    assert places(result) == [(0, 3), (0, 4), (0, 5), (2, 5)]


def test_a_1_percent_error_in_attention_scale_is_found_at_prefill():
    assert places(small_check(patch("attention_scale")))[0] == (0, 0)


def test_a_wrong_token_with_right_logprobs_is_found_in_its_row_alone():
    result = small_check(patch("wrong_token"))
    assert places(result) == [(1, step) for step in range(6)]
    assert {finding.kind for finding in result.findings} == {"emitted-token"}


@pytest.mark.parametrize("name", ["weights_in_place", "whole_class", "other_model"])
def test_a_patch_reaches_neither_the_reference_nor_the_next_candidate(name):
    broken, healthy = small_check([patch(name), "graph"]).checks
    assert (broken.verdict, broken.findings[0].request, broken.findings[0].step) == ("mismatch", 0, 0)
    assert healthy.ok


def test_a_patch_is_compiled_with_the_model():
    result = small_check(f"{TRACED}+{patch('fused_norm')}")
    assert result.ok, result
    assert [evidence["steps"] for evidence in result.checks[0].evidence.values()] == [18, 18]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("compiles_and_falls_back", "suppressed an error"),
        ("compiles_up_to_a_limit", "recompile limit"),
        ("wrong_the_first_time", "other logits the first time"),
    ],
)
def test_a_patch_whose_own_fast_path_escaped_comparison_is_unverified(name, reason):
    assert reason in reasons(small_check(patch(name)))


def test_a_wrapper_that_passes_its_arguments_on_gets_them_all():
    small_check('patch("user_code:Wrapper", waive_evidence=True)').assert_ok()


@pytest.mark.parametrize(
    ("name", "message"), [("returns_a_tuple", "return a model alone"), ("llama", r"a function of \(model\)")]
)
def test_a_patch_of_the_wrong_form_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        small_check(patch(name))


def test_the_default_workload_has_a_prefill_with_no_tail():
    assert check("tiny:llama", patch("empty_tail")).verdict == "mismatch"
