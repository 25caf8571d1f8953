import pytest

from checking import reasons, small_check
from graphparity import UsageError


def test_another_attention_passes_and_the_result_says_which_the_reference_ran():
    result = small_check('attention("eager")').assert_ok()
    assert result.checks[0].provenance["attention"] == "eager"
    assert "the reference ran sdpa attention" in str(result)


def test_the_reference_s_own_attention_proves_nothing():
    assert "the reference runs sdpa attention too" in reasons(small_check('attention("sdpa")'))


def test_a_wrong_attention_that_a_patch_registers_is_a_mismatch():
    mode = 'patch("attention_doubles:register", waive_evidence=True)+attention("too_sharp")'
    assert small_check(mode).verdict == "mismatch"


def test_an_unknown_attention_is_refused():
    with pytest.raises(UsageError, match="transformers refuses"):
        small_check('attention("flsh")')
