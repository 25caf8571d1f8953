"""`graphparity record` and `graphparity compare`, and the file between them."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from engine_toy import generate
from graphparity.base.words import silent
from graphparity.case import Case
from graphparity.checks.traces import compare_recordings, record_free
from graphparity.cli.main import main
from graphparity.mode import Traits
from graphparity.store.baseline import read_trace, write_trace

WORKLOAD = ["--prompt-json", '["Once upon a", "x", "The tide"]', "--steps", "5"]


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    guide = ["--guide", str(folder / "eager")]
    for name, words in {
        "eager": ["tiny:llama", *WORKLOAD],
        "graph": ["tiny:llama", "--mode", "graph(sizes=[4])", *guide],
        "again": ["tiny:llama", *guide],
        "other": ["tiny:llama,seed=1", "--mode", "graph(sizes=[4])", *guide],
        "other-free": ["tiny:llama,seed=1", *WORKLOAD, "--no-noise"],
    }.items():
        assert main(["record", *words, "-q", "-o", str(folder / name)]) == 0
    return folder


@pytest.fixture
def run(traces, monkeypatch, capsys):
    monkeypatch.chdir(traces)
    return lambda *words: (main(list(map(str, words))), "".join(capsys.readouterr()))


def test_two_traces_are_judged_by_the_measured_rule_with_numpy_alone(traces):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, graphparity_modes=None);"
        "from graphparity.cli.main import main; sys.exit(main())"
    )
    words = [sys.executable, "-c", program, "compare", traces / "eager", traces / "graph"]
    printed = subprocess.check_output(words, text=True)
    assert printed.startswith("PASS")
    assert "float64 oracle" in printed
    assert "only the candidate used: graph(sizes=[4])" in printed


def test_a_forced_trace_of_other_weights_differs_at_every_step(run, tmp_path):
    code, printed = run("compare", "eager", "other", "--json", tmp_path / "result.json")
    assert code == 1
    assert "15 of 15 steps differ" in printed
    assert "padded to 4" in printed
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "mismatch"


def test_the_same_mode_twice_needs_a_waiver(run):
    assert run("compare", "eager", "again")[0] == 3
    code, printed = run("compare", "eager", "again", "--waive-evidence")
    assert code == 0
    assert "evidence was waived" in printed


def test_a_fast_path_that_never_ran_is_unverified_on_both_machines(run, tmp_path):
    unused = tmp_path / "unused"
    assert run("record", "--mode", "graph(sizes=[1])", "--guide", "eager", "-o", unused)[0] == 3
    code, printed = run("compare", "eager", unused, "--waive-evidence")
    assert code == 3
    assert "never ran" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compare eager ./eager", "its own reference"),
        ("compare graph eager --atol 0.1", "name first the one that ran free"),
        ("compare other-free graph --atol 0.1", "fed other tokens"),
        ("compare other-free eager", "holds no measured noise"),
        ("compare eager graph --json graph", "named twice, and would be overwritten"),
        ("compare eager absent", "cannot read absent"),
        ("record --guide eager -o eager", "would overwrite the guide"),
        ("record --guide graph -o new", "was itself forced"),
        ("record --guide eager --steps 3 -o new", "brings its own workload"),
        ("record --atol 0 -o new", "concerns two sides"),
        ("record --mode eager --mode graph -o new", "give --mode once"),
    ],
)
def test_a_wrong_pairing_is_a_usage_error(run, words, message):
    code, printed = run(*words.split())
    assert code == 2
    assert message in printed


@pytest.mark.parametrize("name", ["eager", "graph"])
def test_a_trace_is_written_as_it_was_read(traces, tmp_path, name):
    write_trace(tmp_path / "copy", read_trace(traces / name))
    assert json.loads((tmp_path / "copy").read_text()) == json.loads((traces / name).read_text())


def test_a_speculating_servers_tokens_survive_the_file(run, toy, tmp_path):
    plain, fast = (f'server("{toy("vllm", *quirks).url}")' for quirks in ((), ("speculates", "false-values")))
    assert run("record", "toy", "--mode", plain, *WORKLOAD, "-o", tmp_path / "a")[0] == 0
    assert run("record", "toy", "--mode", fast, "--guide", tmp_path / "a", "-o", tmp_path / "b")[0] == 0
    code, printed = run("compare", tmp_path / "a", tmp_path / "b")
    assert code == 0
    assert "only tokens were compared" in printed
    assert "give --precision" in run("compare", "eager", tmp_path / "b")[1]


def by_hand(*quirks, **header):
    """As another engine would write it: the required fields alone, and the top tokens in any order."""
    steps = [
        {
            "token": token,
            "logprob": top[token],
            "top_ids": [*top][::-1],
            "top_logprobs": [*top.values()][::-1],
        }
        for token, top in zip(*generate([1, 2], 3, 5, quirks), strict=True)
    ]
    requests = [{"prompt": [1, 2], "steps": steps}]
    return {"format": "graphparity-trace", "schema": 1, "engine": "mine", "requests": requests, **header}


def compare_by_hand(run, folder, candidate):
    for name, data in (("a", by_hand(features={"fusion": False})), ("b", candidate)):
        (folder / name).write_text(json.dumps(data))
    return run("compare", folder / "a", folder / "b", "--atol", "0.01")


def test_any_engine_can_write_a_trace(run, tmp_path):
    assert compare_by_hand(run, tmp_path, by_hand(features={"fusion": True}, later="field"))[0] == 0
    assert compare_by_hand(run, tmp_path, by_hand("drift", features={"fusion": True}))[0] == 1
    assert compare_by_hand(run, tmp_path, by_hand())[0] == 3


def test_a_pass_on_tokens_alone_says_so(run, tmp_path):
    code, printed = compare_by_hand(run, tmp_path, by_hand(features={"fusion": True}, tokens_only=True))
    assert code == 0 and "only tokens were compared" in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprob": None}, "requests[0].steps[1] needs logprob"),
        ({"top_ids": [1]}, "needs 5 top_ids"),
        ({"top_ids": [1] * 5}, "an id twice"),
        ({"logprob": 17.5}, "not logits"),
        ({"token": 10**30}, "no token id"),
        ({"token": "the"}, "token must be a whole number"),
        ({"logprob": -(10**400)}, "too large"),
        ({"fed": 3}, "only some steps have `fed`"),
        ({"probe_logprobs": [-1.0]}, "as many probe_ids"),
    ],
)
def test_a_wrong_step_is_named(run, tmp_path, change, message):
    data = by_hand()
    data["requests"][0]["steps"][1] |= change
    code, printed = compare_by_hand(run, tmp_path, data)
    assert code == 2
    assert message in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": "x"}, "is not a trace"), ({"schema": 3}, "upgrade"), ({"requests": []}, "no requests")],
)
def test_a_wrong_header_is_named(run, tmp_path, change, message):
    assert message in compare_by_hand(run, tmp_path, by_hand(**change))[1]


def test_the_documented_example_is_a_trace(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "trace-format.md").read_text()
    (tmp_path / "example").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert read_trace(tmp_path / "example").trace.forced


def test_a_trace_gives_back_its_whole_workload_stop_ids_included(tmp_path):
    case = Case.build(model="tiny:llama,layers=1", modes=[], effort="quick", atol=1)
    recording = record_free(case, Traits(draft_length=3), silent)
    lengths = np.diff(recording.trace.offsets)
    assert any(r.stop_ids and r.steps > n for r, n in zip(recording.workload.requests, lengths, strict=True))
    write_trace(tmp_path / "trace", recording)
    assert read_trace(tmp_path / "trace").workload == recording.workload


def test_two_spellings_of_one_mode_are_no_evidence_of_a_fast_path(traces, tmp_path):
    def spelt(name, spelling, schema):
        fields = json.loads((traces / name).read_text()) | {"features": {spelling: True}, "schema": schema}
        (tmp_path / name).write_text(json.dumps(fields))
        return read_trace(tmp_path / name)

    reference, candidate = spelt("eager", "graph(sizes=[1,2,4,8])", 1), spelt("again", "graph", 2)
    (found,) = compare_recordings(reference, candidate, Case.build(model="traces", modes=[])).checks
    assert "no evidence" in found.reasons[0]


def test_a_trace_with_a_smaller_k_claims_only_what_it_lists(traces):
    reference, candidate = read_trace(traces / "eager"), read_trace(traces / "graph")
    full = candidate.trace
    cut = replace(full, top_ids=full.top_ids[:, :2], top_logprobs=full.top_logprobs[:, :2])
    candidate = replace(candidate, trace=cut, probe_ids=None)
    printed = repr(compare_recordings(reference, candidate, Case("any", ())).assert_ok())
    assert "in any top-2 token's log-probability" in printed
    assert "cannot see: errors beyond the top 2 tokens (have the candidate list 20)" in printed


def test_traces_of_different_models_say_so(run):
    assert "name different models: tiny:llama and tiny:llama,seed=1" in run("compare", "eager", "other")[1]
    assert "different models" not in run("compare", "eager", "graph")[1]


def test_a_file_keeps_which_batches_are_scored(tmp_path):
    recording = record_free(Case("tiny:llama,layers=1", (), effort="quick", atol=0.1), Traits(), silent)
    write_trace(tmp_path / "trace.json", recording)
    assert any(recording.workload.scored)
    assert read_trace(tmp_path / "trace.json").workload == recording.workload
