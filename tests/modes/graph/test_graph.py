import pytest

from checking import PROMPTS, patch, places, reasons, small_check
from graphparity import check


def test_a_batch_is_padded_to_its_bucket_and_replayed():
    result = small_check("graph(sizes=[2,4])")
    evidence = result.checks[0].evidence["graph"]
    assert result.ok, result
    assert (evidence["captures"], evidence["replays"], evidence["padded"]) == (2, {"2": 0, "4": 5}, 5)


def test_a_batch_above_the_largest_bucket_runs_eagerly_and_is_counted():
    result = small_check("graph(sizes=[2])", prompts=[*PROMPTS, "more"], batch_size=3)
    evidence = result.checks[0].evidence["graph"]
    assert result.ok, result
    assert (evidence["eager_above_largest"], evidence["steps"]) == (5, 5)


@pytest.mark.parametrize(("mode", "steps"), [("graph(sizes=[1,2])", 6), ("graph", 1)])
def test_a_graph_that_never_replayed_is_unverified(mode, steps):
    assert "never ran" in reasons(small_check(mode, steps=steps))


def test_a_python_value_is_frozen_at_capture():
    eager, captured = small_check(
        [patch("gain_set_by_prefill"), f"{patch('gain_set_by_prefill')}+graph"]
    ).checks
    assert eager.ok
    assert places(captured) == [(request, step) for request in range(3) for step in range(1, 6)]


def test_reading_a_tensor_on_the_host_during_capture_is_an_error_as_on_a_gpu():
    assert ".item()" in reasons(small_check(f"{patch('reads_on_host')}+graph"))


def test_mistral_passes_while_decoding_across_its_window():
    result = check("tiny:mistral", "graph", effort="quick")
    assert result.ok, result
    assert "decode across the window of 32" in result.checks[0].coverage.reached
