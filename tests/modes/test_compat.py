import pytest

from checking import PROMPTS, patch
from graphparity import LONG_PROMPTS, ParityError, UsageError, compare_logprobs
from graphparity_modes.compat import in_process_options


def test_capture_sizes_choose_the_graph_and_the_baseline_stays_eager():
    (check,) = compare_logprobs(
        {"model_name": "tiny:llama", "cudagraph_capture_sizes": [8]}, LONG_PROMPTS
    ).checks
    assert (check.mode, str(check.case.reference)) == ("graph(sizes=[8])", "eager")
    assert (check.tally.steps, check.noise) == (3 * len(LONG_PROMPTS), None)


def test_a_mismatch_raises_an_assertion_that_names_the_engine():
    with pytest.raises(AssertionError, match=r"(?s)MISMATCH.*engine: transformers"):
        compare_logprobs({"model": "tiny:llama", "mode": patch("other_model")}, PROMPTS)


def test_an_unverified_check_raises_too():
    with pytest.raises(ParityError, match="UNVERIFIED"):
        compare_logprobs({"model": "tiny:llama", "cudagraph_capture_sizes": [1]}, PROMPTS)


@pytest.mark.parametrize(
    ("config", "mode"),
    [
        ({}, "compile"),
        (3, "compile"),
        ({"mode": 0, "cudagraph_capture_sizes": [4, 2]}, "graph(sizes=[2,4])"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY", "backend": "eager"}, 'compile(backend="eager")+graph'),
    ],
)
def test_a_compilation_config_becomes_a_mode(config, mode):
    assert str(in_process_options({"model": "m", "compilation_config": config})["modes"][0]) == mode


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "no fast path"),
        ({"compilation_config": {"mode": 0}}, "no fast path"),
        ({"mode": "graph", "dtyep": "float32"}, "did you mean 'dtype'"),
        ({"compilation_config": {"cudagraph_capture_size": [1]}}, "did you mean"),
        ({"mode": "graph", "gpu_memory_utilization": 0.7}, "only a serving engine"),
        ({"mode": "graph", "additional_config": {"fusion": True}}, "only a serving engine"),
        ({"mode": "graph", "enforce_eager": True}, "enforce_eager"),
    ],
)
def test_no_key_is_ever_ignored(extra, message):
    with pytest.raises(UsageError, match=f"{message}.*engine: transformers"):
        compare_logprobs({"model": "tiny:llama", **extra}, PROMPTS)
