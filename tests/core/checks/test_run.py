import pytest

from checking import PROMPTS, patch, reasons, small_check
from graphparity import LLMTestCase, Result, UsageError, Verdict, check, check_workload


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_passes_with_its_twin(dtype):
    result = small_check("graph", dtype=dtype)
    assert result.ok, result
    assert [(c.dtype, c.twin_of) for c in result.checks] == [(dtype, None), ("float32", dtype)]


def test_the_twin_finds_what_half_precision_noise_hides():
    half, twin = small_check(patch("attention_scale"), dtype="bfloat16").checks
    assert (half.verdict, twin.verdict) == ("pass", "mismatch")
    assert "only the float32 twin found a fault" in half.notes[0]
    assert "--no-twin" not in " ".join(half.notes + twin.notes)  # no cast was seen


def test_a_passing_twin_does_not_excuse_a_fault_in_half_precision():
    result = small_check(patch("half_precision_only"), dtype="bfloat16")
    assert result.verdict == "mismatch"
    assert "only this run found a fault" in result.checks[0].notes[0]


def test_a_twin_that_did_not_run_is_a_gap_in_coverage():
    (alone,) = small_check("graph", dtype="bfloat16", twin=False).checks
    assert alone.coverage.missed[0] == "the float32 twin (it was turned off)"


def test_a_missing_device_is_unverified():
    assert "no cuda:99 device" in reasons(small_check("graph", device="cuda:99"))


def test_mismatch_outranks_unverified_which_outranks_pass_and_nothing_is_no_pass():
    assert Verdict.worst(Verdict) == "mismatch"
    assert Verdict.worst([Verdict.PASS, Verdict.UNVERIFIED]) == "unverified"
    assert not Result(())


def test_golden_answers_are_checked_and_a_difference_says_how_close_the_call_was():
    assert check(LLMTestCase("tiny:llama", ["Seven"], golden_answers=["df"]), "graph").ok
    (finding,) = check(LLMTestCase("tiny:llama", ["Seven"], golden_answers=["d\n"]), "graph").findings
    assert (finding.kind, finding.request, finding.step) == ("golden-answer", 0, 1)
    assert "would fit the answer, and was" in finding.message


@pytest.mark.parametrize(
    ("prompts", "answers", "message"),
    [("one", None, "must be a list"), (PROMPTS, ["a"], "one each"), (["a"], [""], "any text would match")],
)
def test_a_malformed_test_case_is_refused(prompts, answers, message):
    with pytest.raises(UsageError, match=message):
        LLMTestCase("tiny:llama", prompts, answers)


def test_a_prompt_file_is_read_whichever_keyword_names_it(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("The sea\ndef\n")
    (found,) = check("tiny:llama", "graph", prompt_file=str(file), steps=2).checks
    assert [bytes(request.prompt) for request in found.workload.requests] == [b"The sea", b"def"]
    assert f"--prompts {file}" in found.rerun
    with pytest.raises(UsageError, match="keep one"):
        check("tiny:llama", "graph", prompt_file=file, prompts=["other"])
    with pytest.raises(UsageError, match="cannot read"):
        check("tiny:llama", "graph", prompt_file="absent.txt")


@pytest.mark.parametrize("option", [{"update_weights": True}, {"steps": 2}, {"prompts": ["a"]}])
def test_exact_batches_refuse_an_option_that_would_build_others(option):
    with pytest.raises(UsageError, match=f"{next(iter(option))} would do nothing"):
        check_workload("tiny:llama", "graph", [{"requests": [{"prompt": [5, 6], "steps": 3}]}], **option)


def test_a_result_counts_the_allowances_that_widened_its_limits():
    (few,), (many,) = (small_check("graph", steps=steps).checks for steps in (6, 30))
    assert (few.tally.allowances, many.tally.allowances) == ({"few steps": 18}, {})
