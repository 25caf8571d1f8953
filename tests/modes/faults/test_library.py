import pytest

from graphparity.audit import run_audit
from graphparity.checks.api import make_case

PROMPTS = ["The tide goes out twice", "def f(x):", "one two one two one"]
SPECULATIVE = ["rejected-token-kept", "acceptance-off-by-one", "proposals-see-ahead"]
PARALLEL = ["missing-all-reduce", "bias-on-every-rank"]


def outcomes(model, mode, names, **options):
    audit = run_audit(make_case(model, mode, **options), names)
    return {trial.change.name: str(trial.measured) for trial in audit.trials}


def test_the_audit_catches_faults_in_speculative_bookkeeping():
    assert outcomes("tiny:llama", "ngram", SPECULATIVE, prompts=PROMPTS) == dict.fromkeys(
        SPECULATIVE, "caught"
    )


def test_the_audit_catches_faults_in_the_reduction():
    found = outcomes("tiny:starcoder2", "tp", PARALLEL, prompts=PROMPTS, steps=3)
    assert found == dict.fromkeys(PARALLEL, "caught")


@pytest.mark.parametrize("mode", ["graph(sizes=[2])", "tp+graph(sizes=[2])"])
def test_an_overwritten_output_is_caught_whatever_wraps_the_graphs(mode):
    found = outcomes(
        "tiny:llama,layers=1", mode, ["output-overwritten"], prompts=[*PROMPTS, "a"], steps=2, batch_size=3
    )
    assert found == {"output-overwritten": "caught"}


def test_the_audit_catches_a_quantization_scale_that_is_a_thousandth_off():
    case = make_case("tiny:llama", "graph(sizes=[4])", quantization="int8", prompts=PROMPTS, steps=3)
    (trial,) = run_audit(case, ["wrong-quantization-scale"]).trials
    assert (trial.measured, trial.size) == ("caught", 0.001)


def test_a_fault_that_cannot_occur_is_not_counted_as_caught():
    names = ["wrong-quantization-scale", "bias-on-every-rank", "burst-passes-stop"]
    found = outcomes("tiny:llama", "tp", names, prompts=PROMPTS, steps=2)
    assert found == dict.fromkeys(names, "not applicable")


@pytest.mark.slow
def test_the_built_workload_has_a_stop_inside_an_accepted_burst():
    mode = 'draft(model="tiny:llama,layers=2")'
    assert outcomes("tiny:llama", mode, ["burst-passes-stop"], effort="quick") == {
        "burst-passes-stop": "caught"
    }


def test_the_default_workload_shows_a_dropped_tail_at_each_tile_size():
    names = [f"tail-of-tile-{tile}-dropped" for tile in (8, 16, 32, 64, 128)]
    assert outcomes("tiny:llama,layers=1", "graph", names) == dict.fromkeys(names, "caught")


def test_an_audit_in_which_no_fault_fired_does_not_pass():
    case = make_case("tiny:llama,layers=1", "graph", prompts=PROMPTS, steps=2)
    audit = run_audit(case, ["tail-of-tile-128-dropped", "split-matmul"])
    assert ([trial.measured for trial in audit.trials], audit.verdict) == (
        ["not applicable", "quiet"],
        "unverified",
    )
