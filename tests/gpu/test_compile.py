"""Inductor's Triton kernels, and its own CUDA graphs."""

from checking import PROMPTS, places, reasons
from gpu.suite import DTYPES, MARKS, ON_GPU, checking, given, patch, unrehearsed

pytestmark = MARKS

REDUCE_OVERHEAD = 'compile(mode="reduce-overhead")'
ONE_LAYER = "tiny:llama,layers=1"
# So that a prefill comes between two replays, and the second batch inherits the first one's slots.
TWO_BATCHES = {"prompts": [*PROMPTS, "one more"], "batch_size": 2}


@given(
    float32=checking(REDUCE_OVERHEAD, **TWO_BATCHES),
    bfloat16=checking(REDUCE_OVERHEAD, dtype="bfloat16", **TWO_BATCHES),
    by_option=checking('compile(options={"triton.cudagraphs": True})', ONE_LAYER, **TWO_BATCHES),
)
def test_inductor_s_cuda_graphs_pass_and_only_replayed_steps_are_proof(outcome):
    assert outcome.ok, outcome
    evidence = outcome.checks[0].evidence["compile"]
    if ON_GPU:
        counts = evidence["cuda_graphs"]
        assert counts["recorded"] and counts["warmed_up"] and not counts["skipped"], counts
        assert 0 < evidence["steps"] == 2 * counts["replayed"], evidence
    else:
        assert evidence["cuda_graphs"].startswith("not checked")


@given(**{dtype: checking(["compile", "compile+graph(sizes=[4])"], dtype=dtype) for dtype in DTYPES[:2]})
def test_inductor_s_kernels_pass_alone_and_inside_a_captured_graph(outcome):
    assert outcome.ok, outcome
    assert [check.evidence["compile"]["steps"] for check in outcome.checks] == [18, 18]


@given(checking('generate(cache_implementation="static")', ONE_LAYER))
def test_generate_replays_its_static_cache_s_graph(outcome):
    assert outcome.ok, outcome
    assert not ON_GPU or outcome.checks[0].evidence["compile"]["cuda_graphs"]["replayed"]


@given(checking("compile", "tiny:gpt2", dtype="float16"))
def test_inductor_s_kernels_pass_in_float16(outcome):
    assert outcome.ok, outcome


@given(checking(f"{patch('wrong_when_replayed')}+{REDUCE_OVERHEAD}", ONE_LAYER))
def test_a_fault_that_only_a_replay_has_is_found_after_the_warm_up(outcome):
    assert outcome.verdict == ("mismatch" if ON_GPU else "pass"), outcome
    assert {step for _, step in places(outcome)} == ({2, 3, 4, 5} if ON_GPU else set())


@unrehearsed
@given(
    counted=checking(f"{patch('writes_to_a_tensor_that_may_move')}+{REDUCE_OVERHEAD}", ONE_LAYER),
    without_a_word=checking(f'{patch("warms_up_for_ever")}+compile(backend="cudagraphs")', ONE_LAYER),
)
def test_skipped_cuda_graphs_are_unverified(outcome):
    assert "asked for CUDA graphs and skipped them" in reasons(outcome)


@unrehearsed
@given(checking(REDUCE_OVERHEAD, ONE_LAYER, steps=3))
def test_cuda_graphs_that_were_only_warmed_up_and_recorded_are_unverified(outcome):
    assert "no CUDA graph was replayed" in reasons(outcome)


@unrehearsed
@given(checking(f"{REDUCE_OVERHEAD}+graph"))
def test_inductor_s_cuda_graphs_cannot_stand_inside_ours(outcome):
    assert "check it without graph" in reasons(outcome)
