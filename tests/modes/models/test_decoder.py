import json
from pathlib import Path

import pytest

from adopted_project import case, command, configure
from checking import TRACED, reasons, small_check
from graphparity import UsageError, check, check_invariance
from graphparity.base.registry import known_parts
from graphparity.base.serving import PAGED, Event
from graphparity.cli.main import main
from graphparity.results.result import write_json

EXAMPLE, LOCKSTEP = "own_decoders:example", "own_decoders:in_lockstep"
FAULT = 'patch("own_decoders:branch_too_large")'
REPETITIVE = {"prompts": ["The tide goes out twice", "def f(x):", "one two one two one"], "steps": 48}


@pytest.mark.parametrize("model", [EXAMPLE, LOCKSTEP])
@pytest.mark.parametrize("mode", ["graph(sizes=[4])", TRACED, "export", "ngram", "serve(budget=4)+graph"])
def test_a_decoder_passes_in_each_mode(model, mode):
    small_check(mode, model, **REPETITIVE if mode == "ngram" else {}).assert_ok()


@pytest.mark.long
def test_the_example_passes_under_inductor():
    small_check("compile", EXAMPLE).assert_ok()


@pytest.mark.parametrize("model", [EXAMPLE, LOCKSTEP])
def test_the_built_workload_reaches_padded_buckets_and_finds_stale_padding(model):
    healthy, faulty = check(model, ["graph", 'inject("stale-padding")+graph'], effort="quick").checks
    assert healthy.ok and "bucket 4 full, then padded" in healthy.coverage.reached
    assert faulty.verdict == "mismatch"


def test_serve_claims_nothing_of_blocks_that_the_decoder_does_not_have():
    (found,) = check(EXAMPLE, "serve", effort="quick").assert_ok().checks
    assert {Event.LATER_CHUNK, Event.PREEMPTED_IN_DECODE} <= set(found.coverage.reached)
    assert not set(PAGED) & {*found.coverage.reached, *found.evidence["serve"]["events"]}


def test_explain_names_the_module_of_a_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(Path("result.json"), small_check(FAULT, EXAMPLE))
    main(["explain", "-q", "result.json", "--json", "found.json"])
    assert json.loads(Path("found.json").read_text())["module"] == "layers.1.feed_forward"


def test_its_modules_are_judged_in_half_precision():
    modes = [FAULT, 'patch("own_decoders:norm_in_float32", waive_evidence=True)']
    faulty, harmless = check(EXAMPLE, modes, dtype="bfloat16", twin=False, effort="quick").checks
    assert {finding.module for finding in faulty.findings} - {None} == {"layers.1.feed_forward"}
    assert harmless.ok, harmless


def test_the_oracle_doubts_a_decoder_whose_own_cache_is_wrong():
    assert "the reference itself looks wrong" in reasons(small_check("graph", "own_decoders:slots_forgotten"))


def test_it_has_golden_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    graphparity = command(capsys)
    configure(case(model=EXAMPLE, modes=["graph"]))
    assert [graphparity("golden", action).code for action in ("update", "check")] == [0, 0]
    configure(case(model=EXAMPLE, modes=[FAULT]))
    assert graphparity("golden", "check").code == 1


def test_a_third_party_s_engine_has_it_as_its_oracle_and_has_golden_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(known_parts(), "whole", "own_engine:Whole")
    monkeypatch.chdir(tmp_path)
    graphparity, prompts = command(capsys), [[5, 9, 2], [7]]
    (found,) = check(EXAMPLE, "whole(fast=True)", prompts=prompts).assert_ok().checks
    assert (found.noise.precision, found.noise.source) == (
        "float32",
        "the reference against a float64 oracle",
    )
    configure(case(model=EXAMPLE, modes=["whole(fast=True)"], prompts=prompts))
    assert [graphparity("golden", action).code for action in ("update", "check")] == [0, 0]
    configure(case(model=EXAMPLE, modes=["whole(fast=True, gain=1.001)"], prompts=prompts))
    assert graphparity("golden", "check").code == 1


@pytest.mark.parametrize(
    ("model", "mode", "words"),
    [
        ("own_decoders:unadapted", "graph", r"`vocabulary`.*`context`.*`allocate\(slots, positions\)`\. Add"),
        ("own_decoders:last_logits_only", "graph", r"returned shape \[1, 100\].*here \[1, 1, 100\]"),
        (EXAMPLE, "tp", "tp needs a transformers model"),
        (EXAMPLE, "generate(use_cache=False)", "generate needs a transformers model"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(model, mode, words):
    with pytest.raises(UsageError, match=words):
        small_check(mode, model)


def test_invariance_leaves_out_the_prefix_cache_and_says_so():
    checks = check_invariance(EXAMPLE, effort="quick").assert_ok().checks
    assert len(checks) == 3 and "keeps its own cache" in checks[0].coverage.unseen[0]


@pytest.mark.parametrize("fault", ["last-embedding-unread", "prompt-scores-unwritten"])
def test_the_audit_s_faults_reach_it(fault):
    assert check(EXAMPLE, f'inject("{fault}")', effort="quick").verdict == "mismatch"
