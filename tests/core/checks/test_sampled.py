import re

import pytest

from graphparity import UsageError, check
from graphparity.audit import run_audit
from graphparity.base.sampling import Sampling
from graphparity.checks.api import make_case
from graphparity.results.result import write_json
from graphparity.store.results import read_result

MODEL = "tiny:llama,layers=1"
NUCLEUS = {"sampling": "temperature=0.8, top_p=0.9", "effort": "quick"}


def caught(mode, names, **options):
    audit = run_audit(make_case(MODEL, mode, **NUCLEUS | options), names)
    assert [str(trial.measured) for trial in audit.trials] == ["caught"] * len(names), audit
    return {trial.change.name: trial for trial in audit.trials}


def test_a_right_sampler_passes_with_its_power_and_its_twin(tmp_path):
    result = check(MODEL, "graph", dtype="bfloat16", **NUCLEUS).assert_ok()
    assert [found.dtype for found in result.checks] == ["bfloat16", "float32"]
    assert "would detect a temperature off by" in repr(result) and "one check in a million" in repr(result)
    assert "--sampling 'temperature=0.8, top_p=0.9'" in result.checks[0].rerun
    write_json(tmp_path / "result.json", result)
    assert read_result(tmp_path / "result.json").checks[0].case.sampling.each == (Sampling(0.8, top_p=0.9),)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("nucleus-cut-early", "sampling-cut"),
        ("seed-frozen", "sampling-dependence"),
        ("seed-reset-each-batch", "sampling-dependence"),
        ("rows-share-noise", "sampling-dependence"),
    ],
)
def test_a_fault_in_the_sampler_is_found_and_named(fault, kind):
    result = check(MODEL, f'inject("{fault}")', **NUCLEUS)
    assert kind in {finding.kind for finding in result.findings}, result


@pytest.mark.slow
def test_a_temperature_that_is_five_percent_off_is_found_and_measured():
    result = check(MODEL, 'inject("wrong-temperature", size=0.05)', sampling=NUCLEUS["sampling"])
    assert any(re.search(r"temperature were [3-7]\.\d% too low", each.message) for each in result.findings), (
        result
    )


@pytest.mark.slow
def test_rejection_sampling_is_right_and_a_faulty_verifier_is_caught():
    caught('draft(model="tiny:llama,layers=2")', ["verifier-ignores-temperature"])
    assert check(MODEL, "ngram", **NUCLEUS).assert_ok().checks[0].evidence["ngram"]["accepted"]


@pytest.mark.slow
def test_a_suspect_run_is_decided_by_a_longer_one():
    (found,) = check(MODEL, 'inject("wrong-temperature", size=0.028)', **NUCLEUS).checks
    assert found.verdict == "mismatch" and "4 times the draws" in found.notes[-1]


@pytest.mark.slow
def test_a_verifier_that_shares_noise_with_its_draft_is_caught():
    mode = 'inject("verifier-shares-noise")+draft(model="tiny:llama,layers=2")'
    assert "sampling-draft" in {finding.kind for finding in check("tiny:llama", mode, **NUCLEUS).findings}


@pytest.mark.slow
def test_near_ties_between_an_engines_experts_may_move_a_token_past_the_cut():
    options = {"dtype": "bfloat16", "effort": "quick", "twin": False, "seed": 5080}
    sampling = "temperature=0.5, top_k=50, top_p=0.99, min_p=0.1"
    assert check("tiny:mixtral,seed=5080", "generate", sampling=sampling, **options).ok


def test_a_fault_in_the_model_shows_in_its_draws():
    result = check(MODEL, 'patch("reach_patches:logits_rolled")', **NUCLEUS)
    assert result.findings[0].kind == "sampling-outside"


@pytest.mark.parametrize("mode", ["generate()", pytest.param("generate_batch", marks=pytest.mark.slow)])
def test_transformers_own_samplers_pass(mode):
    check(MODEL, mode, sampling="temperature=1.2, top_k=40, min_p=0.02", effort="quick").assert_ok()


def test_draws_that_have_no_choice_prove_nothing():
    (found,) = check(MODEL, "serve(budget=512)", sampling="temperature=1e-6", effort="quick").checks
    assert found.verdict == "unverified" and "draws had a choice of tokens, too few" in found.reasons[0]


@pytest.mark.parametrize(
    "typed", ["Temperature = 0.8; TOP-P: .9", {"top_p": 0.9, "temperature": 0.8, "top_k": -1}]
)
def test_settings_are_read_as_people_type_them(typed):
    assert Sampling.from_data(typed) == Sampling(0.8, top_p=0.9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampling": "0.8"}, "written like"),
        ({"sampling": "temp=1"}, "unknown sampling setting"),
        ({"sampling": "temperature=0"}, "for greedy decoding, drop --sampling"),
        ({"sampling": "top_p=90"}, "at most 1"),
        ({"sampling": "top_k=1.5"}, "whole number"),
        ({"sampling": "top_p=0.9", "atol": 0.1}, "no use for --atol"),
    ],
)
def test_wrong_settings_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        check(MODEL, "graph", **options)


def test_a_scheduler_that_did_nothing_is_unverified_as_in_a_greedy_check():
    idle = "serve(block=64,budget=4096,prefix_cache=False)"
    result = check(
        "tiny:llama,layers=1", idle, prompts=["The sea"], steps=4, sampling="temperature=1", effort="quick"
    )
    assert result.verdict == "unverified" and result.checks[0].codes[0] == "no-evidence"
