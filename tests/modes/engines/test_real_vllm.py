"""The real vLLM, on whatever device it was built for. `scripts/build-engine` makes one for a CPU."""

import importlib.util
import os

import pytest
import transformers

from graphparity import SHORT_PROMPTS, Verdict, check, check_invariance, compare_logprobs
from graphparity.base.serving import Event
from graphparity.cli.main import main
from graphparity_modes.engines.servers.process import Process
from modes.engines.recorded_vllm import CROWDED, MODEL, NGRAM, SMALL, serve_words

pytestmark = [
    pytest.mark.external,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed"),
]

INTERPRETED_V2 = "TRITON_INTERPRET" in os.environ and os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0"
WRONG_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 90000}}
REPEATING = ["one two three " * 13 + "one", "a b c d " * 11 + "a", "red green blue " * 9 + "red"]


@pytest.fixture(autouse=True, scope="module")
def _one_process():
    """Each further process imports vLLM again. The server's test keeps its usual three."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        yield


@pytest.fixture
def _triton(monkeypatch):
    """Speculation needs Triton, which a CPU build keeps on only if it is shown no device."""
    if INTERPRETED_V2:
        pytest.skip("Triton's interpreter cannot run the n-gram kernel of model runner V2")
    if os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def spec(**keys):
    keys = SMALL | {"distributed_executor_backend": "uni"} | keys
    return f"vllm({', '.join(f'{key}={value!r}' for key, value in keys.items())})"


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
    assert "decode with several rows" in in_float32[0].coverage.reached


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


def test_a_saved_miniature_passes(tmp_path):
    transformers.Qwen3Config(num_key_value_heads=8).save_pretrained(tmp_path / "full")
    assert main(["mini", str(tmp_path / "full"), "-o", str(tmp_path / "mini")]) == 0
    result = check(str(tmp_path / "mini"), spec(), prompts=SHORT_PROMPTS, steps=8)
    print(repr(result))
    assert "float64 oracle" in result.assert_ok().checks[0].noise.source


@pytest.mark.usefixtures("_triton")
def test_compare_logprobs_passes_with_speculation():
    keys = {"model": MODEL, "dtype": "float32", "enforce_eager": True, "speculative_config": NGRAM}
    result = compare_logprobs(
        keys | SMALL | {"distributed_executor_backend": "uni"}, REPEATING[:2], engine="vllm"
    )
    print(repr(result))
    assert result.checks[0].evidence["vllm"]["accepted"] > 0


@pytest.mark.usefixtures("_triton")
def test_its_scheduler_cuts_and_preempts_under_speculation():
    crowded = spec(**CROWDED, enforce_eager=True, speculative_config=NGRAM, serving=True)
    (found,) = run(
        crowded,
        reference=spec(enforce_eager=True, max_model_len=96, block_size=32),
        prompts=REPEATING,
        steps=28,
    )
    assert found.ok
    assert {Event.LATER_CHUNK, Event.PREEMPTED_IN_DECODE} <= set(found.evidence["vllm"]["events"])


@pytest.mark.usefixtures("_triton")
def test_every_relation_of_invariance_holds_under_speculation():
    mode = spec(enforce_eager=True, block_size=32, speculative_config=NGRAM)
    result = check_invariance(MODEL, mode, prompts=REPEATING, steps=8)
    print(repr(result))
    assert len(result.assert_ok().checks) == 4


@pytest.fixture
def served(monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    return SMALL | {"distributed_executor_backend": "uni", "block_size": 32, "dtype": "float32"}


@pytest.mark.skipif(INTERPRETED_V2, reason="on a CPU, its log says nothing of compilation")
def test_vllm_serve_passes_with_the_evidence_of_its_log(served):
    eager = serve_words(**served, enforce_eager=True)
    (found,) = run(f"server(launch={serve_words(**served)!r})", reference=f"server(launch={eager!r})")
    assert found.ok
    assert "only the candidate used: compilation" in found.notes


def test_a_running_server_is_invariant(served, tmp_path):
    process = Process(serve_words(**served, enforce_eager=True), str(tmp_path / "log"), "")
    try:
        result = check_invariance(MODEL, f'server("{process.url}", startup=300)', prompts=REPEATING, steps=6)
    finally:
        process.stop()
    print(repr(result))
    assert len(result.assert_ok().checks) == 3


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mini") / "model"
    assert main(["mini", MODEL, "-o", str(folder)]) == 0
    return str(folder)


def against_transformers(model, mode, **options):
    result = check(model, mode, **{"effort": "quick", "twin": False} | options)
    print(repr(result))
    return result.checks


EAGER = {"enforce_eager": True, "waive_evidence": True, "max_model_len": 512}


def test_adapters_pass_and_a_stale_table_of_slots_is_caught(miniature):
    modes = [
        spec(**EAGER, worker_extension_cls=f"vllm_faults.{name}") for name in ("MendedLora", "StaleLoraTable")
    ]
    right, wrong = against_transformers(miniature, modes, reference="eager", adapters=3)
    assert right.ok and "rows with other adapters in one batch" in right.coverage.reached
    assert "with the adapter" in wrong.findings[0].place


def test_penalties_pass_and_those_on_other_rows_are_caught(miniature):
    modes = [spec(**EAGER), spec(**EAGER, worker_extension_cls="vllm_faults.PenaltiesOnOtherRows")]
    right, wrong = against_transformers(miniature, modes, sampling="temperature=0.8, top_k=20")
    assert right.ok and any("seeded requests ran in other batches" in note for note in right.notes)
    assert "penalty" in wrong.findings[0].message


def test_an_update_of_its_weights_and_an_abort_harm_nothing(miniature):
    mode = spec(**EAGER, serving=True, max_num_batched_tokens=64, max_num_seqs=8, block_size=32)
    (found,) = against_transformers(miniature, mode, reference="eager", update_weights=True)
    assert found.ok and "other weights loaded in place" in found.coverage.reached


def test_images_pass_against_transformers():
    model, options = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        {"prompts": SHORT_PROMPTS[:2], "images": True, "steps": 4},
    )
    mode = spec(**EAGER, limit_mm_per_prompt={"image": 2}, skip_mm_profiling=True)
    (found,) = against_transformers(model, mode, reference="eager", **options)
    assert found.ok and "two images in one request" in found.coverage.reached
