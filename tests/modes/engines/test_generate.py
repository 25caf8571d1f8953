"""transformers' own `generate`."""

import pytest

from graphparity import SHORT_PROMPTS, UsageError, Verdict, check

PROMPTS = ["abcabcabcabcab", "the tide, the tide, the", "x"]
TINY = "tiny:llama,layers=1"
STATIC = 'cache_implementation="static", disable_compile=True'


def judge(mode, model=TINY, **options):
    (only,) = check(model, mode, **{"prompts": PROMPTS, "steps": 6} | options).checks
    return only


def static(backend):
    return f'generate(cache_implementation="static", compile_config={{"backend": "{backend}"}})'


def test_plain_generate_agrees_on_the_built_workload_and_passes_only_with_a_waiver():
    modes = ["generate", "generate(waive_evidence=True)"]
    plain, waived = check(TINY, modes, effort="quick").checks
    assert plain.verdict is Verdict.UNVERIFIED
    assert "no evidence that the candidate took a fast path" in plain.reasons[0]
    assert waived.ok
    assert "the same weights loaded again" in waived.coverage.missed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("prefill_chunk_size=100000", "prefill_chunk_size had no effect"),
        ('cache_implementation="paged"', "generate's cache was DynamicCache"),
        (
            'cache_implementation="paged", prefill_chunk_size=4, waive_evidence=True',
            "cache_implementation had",
        ),
        ("prefill_chunk_size=4, prompt_lookup_num_tokens=3", "check it without speculation"),
        ('cache_implementation="dynamic"', "no evidence"),
        ('cache_config={"nbits": 4}, prefill_chunk_size=4', "cache_config had no effect"),
        ("max_cache_len=64, prefill_chunk_size=4", "max_cache_len had no effect"),
        (f"{STATIC}, max_cache_len=8", "max_cache_len had no effect"),
        (f"{STATIC}, prefill_chunk_size=23", "prefill_chunk_size had no effect"),
        ('prefill_chunk_size=4, env={"FUSED": "1"}', "no evidence that the variable FUSED took effect"),
    ],
)
def test_an_option_that_had_no_effect_is_unverified_whatever_else_ran(options, cause):
    found = judge(f"generate({options})")
    assert found.verdict is Verdict.UNVERIFIED
    assert cause in found.reasons[0]


def test_each_option_that_took_effect_is_named():
    found = judge(f"generate({STATIC}, max_cache_len=64, prefill_chunk_size=4)")
    assert found.ok
    assert (
        "only the candidate used: cache StaticCache, cache length 64, prefill in chunks of 4" in found.notes
    )


def test_the_default_cache_is_a_fast_path_beside_no_cache():
    assert judge("generate", reference="generate(use_cache=False)").ok


def test_compiled_chunks_of_a_prefill_do_not_count_as_decode():
    found = judge(static("eager").replace("(", "(prefill_chunk_size=12, "))
    assert found.ok
    assert found.evidence["generate"]["compiled_passes"] == found.evidence["generate"]["decode_passes"] == 5


def test_jambas_chunked_prefill_is_a_mismatch():
    """transformers#47087: each chunk restarts the Mamba layers' state."""
    found = judge("generate(prefill_chunk_size=16)", "tiny:jamba", prompts=None, steps=None)
    assert found.verdict is Verdict.MISMATCH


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


@pytest.mark.long
def test_a_compiled_static_cache_and_prompt_lookup_pass_on_a_pretrained_model():
    modes = ['generate(cache_implementation="static")', "generate(prompt_lookup_num_tokens=4)"]
    prompts = [*SHORT_PROMPTS[:3], "one two three, " * 4]
    result = check("distilbert/distilgpt2", modes, prompts=prompts, steps=12)
    print(repr(result))
    compiled, lookup = result.assert_ok().checks
    assert compiled.evidence["generate"]["compiled_passes"] == 11
    assert compiled.evidence["compile"]["backend"] == "inductor"
    assert lookup.evidence["generate"]["accepted"] > 0


@pytest.mark.parametrize(
    ("model", "verdict"),
    [("tiny:llama", "pass"), ("modes.engines.generate_faults:loses_a_bit_plane", "mismatch")],
)
def test_a_quantized_cache_is_held_to_the_rounding_of_its_bits(model, verdict):
    config = {"backend": "hqq", "nbits": 8, "q_group_size": 16}
    mode = f'generate(cache_implementation="quantized", cache_config={config})'
    (found,) = check(model, mode, prompts=PROMPTS, steps=12).checks
    assert found.verdict == verdict and "rounded plainly" in found.noise.source, found
