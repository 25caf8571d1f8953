"""transformers' own `generate`."""

import pytest

from graphparity import SHORT_PROMPTS, UsageError, Verdict, check

PROMPTS = ["abcabcabcabcab", "the tide, the tide, the", "x"]
TINY = "tiny:llama,layers=1"


def judge(mode, model=TINY, **options):
    (only,) = check(model, mode, **{"prompts": PROMPTS, "steps": 6} | options).checks
    return only


def static(backend):
    return f'generate(cache_implementation="static", compile_config={{"backend": "{backend}"}})'


def test_plain_generate_passes_on_the_built_workload():
    found = judge("generate", prompts=None, steps=None, effort="quick")
    assert found.ok
    assert "weights reloaded between batches" in found.coverage.missed


def test_a_faulty_compiler_is_caught_in_decode_at_every_forced_step():
    found = judge(static("modes.engines.generate_faults:skewing_backend"))
    assert found.verdict is Verdict.MISMATCH
    assert (found.tally.steps, found.tally.differing) == (18, 15)
    assert found.evidence["generate"]["compiled_passes"] == 5


def test_a_run_that_never_reaches_compiled_code_is_unverified():
    found = judge(static("eager"), steps=1)
    assert found.verdict is Verdict.UNVERIFIED
    assert "compiles decode alone" in found.reasons[0]


def test_an_assistant_passes_with_drafts_accepted_and_rejected():
    found = judge(
        f'generate(assistant_model="{TINY}", num_assistant_tokens=3)', "tiny:llama,layers=2", steps=16
    )
    assert found.ok
    assert 0 < found.evidence["generate"]["accepted"] < found.evidence["generate"]["drafted"]
    assert "decode with several rows" in found.coverage.missed


def test_a_faulty_roll_back_is_caught():
    assert (
        judge("generate(prompt_lookup_num_tokens=3)", "modes.engines.generate_faults:crops_badly").verdict
        is Verdict.MISMATCH
    )


def test_a_lookup_that_finds_nothing_is_unverified():
    found = judge("generate(prompt_lookup_num_tokens=3)", prompts=["x"], steps=2)
    assert found.verdict is Verdict.UNVERIFIED
    assert "nothing was drafted" in found.reasons[0]


def test_an_option_that_transformers_refuses_is_a_usage_error():
    with pytest.raises(UsageError, match="transformers refuses"):
        judge('generate(cache_implementation="dinamic")')


@pytest.mark.slow
def test_a_compiled_static_cache_and_prompt_lookup_pass_on_a_pretrained_model():
    modes = ['generate(cache_implementation="static")', "generate(prompt_lookup_num_tokens=4)"]
    prompts = [*SHORT_PROMPTS[:3], "one two three, " * 4]
    result = check("distilbert/distilgpt2", modes, prompts=prompts, steps=12)
    print(repr(result))
    compiled, lookup = result.assert_ok().checks
    assert compiled.evidence["generate"]["compiled_passes"] == 11
    assert compiled.evidence["compile"]["backend"] == "inductor"
    assert lookup.evidence["generate"]["accepted"] > 0
