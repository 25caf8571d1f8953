"""The real vLLM, on whatever device it was built for. Run with `pytest -m external tests/modes/engines`."""

import importlib.util

import pytest

from graphparity import SHORT_PROMPTS, Verdict, check, compare_logprobs
from modes.engines.recorded_vllm import MODEL, SMALL, serve_words

pytestmark = [
    pytest.mark.external,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed"),
]

WRONG_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 90000}}


def spec(**keys):
    return f"vllm({', '.join(f'{key}={value!r}' for key, value in (SMALL | keys).items())})"


def run(mode, **options):
    result = check(MODEL, mode, **{"prompts": SHORT_PROMPTS, "steps": 8, "twin": False} | options)
    print(repr(result))
    return result.checks


@pytest.fixture(scope="module")
def in_float32():
    """Three candidates share one reference."""
    modes = [spec(), spec(hf_overrides=WRONG_ROPE, enforce_eager=True), spec(compilation_config={"mode": 0})]
    return run(modes, reference=spec(enforce_eager=True))


def test_compiled_passes_in_float32_with_evidence(in_float32):
    assert in_float32[0].ok
    assert in_float32[0].evidence["vllm"]["compiled"]
    assert "float64 oracle" in in_float32[0].noise.source


def test_a_wrong_rope_base_is_caught_at_every_step(in_float32):
    assert in_float32[1].verdict is Verdict.MISMATCH
    assert in_float32[1].tally.differing == 64


def test_an_eager_engine_offered_as_the_fast_path_does_not_pass(in_float32):
    assert in_float32[2].verdict is Verdict.UNVERIFIED
    assert "ran its model eagerly" in in_float32[2].reasons[0]


def test_compiled_passes_in_bfloat16_with_evidence():
    (found,) = run(spec(), dtype="bfloat16")
    assert found.ok
    assert found.evidence["vllm"]["compiled"]
    assert found.tally.steps == 64


def test_compare_logprobs_passes_with_speculation():
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    keys = {"model": MODEL, "dtype": "float32", "enforce_eager": True, "speculative_config": speculation}
    result = compare_logprobs(
        keys | SMALL, ["one two three " * 4 + "one", "a b a b a b a b a"], engine="vllm"
    )
    print(repr(result))
    assert result.checks[0].evidence["vllm"]["accepted"] > 0


def test_vllm_serve_passes_through_server():
    fast, eager = (serve_words(dtype="{dtype}", **SMALL, **keys) for keys in ({}, {"enforce_eager": True}))
    (found,) = run(f"server(launch={fast!r})", reference=f"server(launch={eager!r})")
    assert found.ok
    assert "only the candidate used: compilation" in found.notes
