from pathlib import Path

import pytest

from checking import reasons
from graphparity import UsageError, check_invariance
from graphparity.cli.main import main

FEW = {"prompts": ["The tide goes out", "def", "Seven times"], "steps": 3}


def verdicts(result):
    return {check.relation: str(check.verdict) for check in result.checks}


def test_stock_pytorch_is_invariant_within_rounding_and_each_relation_has_its_evidence():
    checks = check_invariance("tiny:llama", effort="quick").assert_ok().checks
    assert [check.evidence[check.relation]["steps"] > 0 for check in checks] == [True] * 4
    assert "a hit on generated tokens" in checks[3].evidence["serve"]["events"]


def test_only_the_relation_that_a_fault_breaks_fails():
    result = check_invariance("tiny:llama", 'inject("chunk-loses-last-key")+serve', effort="quick")
    assert [name for name, verdict in verdicts(result).items() if verdict == "mismatch"] == [
        "whole or chunked"
    ]


def test_a_fault_in_cached_generated_tokens_fails_the_warm_run():
    mode = 'inject("generated-block-cached-early")+serve'
    assert (
        check_invariance("tiny:llama", mode, relations=["cold-or-warm-prefix"], effort="quick").verdict
        == "mismatch"
    )


def test_a_warm_run_follows_the_routes_of_experts():
    check_invariance("tiny:mixtral", relations=["cold-or-warm-prefix"], effort="quick").assert_ok()


def test_a_relation_that_did_not_happen_is_unverified():
    result = check_invariance("tiny:llama", relations=["alone-or-batched"], prompts=["Seven"], steps=3)
    assert "no step was seen to hold two requests" in reasons(result)


def test_exact_fails_on_stock_pytorch_and_names_the_op(capsys):
    code = main(
        ["invariance", "tiny:llama", "--exact", "--effort", "quick", "--relation", "prefill-or-decode"]
    )
    assert code == 1
    assert "the first op whose result differs is" in capsys.readouterr().out


def test_exact_passes_with_the_batch_invariant_example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples" / "kernels")
    result = check_invariance(
        "tiny:llama,layers=1", 'patch("batch_invariant:use_in_model")', exact=True, **FEW
    )
    assert list(verdicts(result).values()) == ["pass"] * 4, result


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": "graph"}, "remove reference"),
        ({"relations": ["cold-or-warm"]}, "cold-or-warm-prefix"),
        ({"exact": True, "atol": 0.1}, "keep one"),
    ],
)
def test_what_cannot_apply_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        check_invariance("tiny:llama", **options)
