import json
import shlex

import pytest

from core.checks import scorer_doubles
from graphparity import Result, UsageError
from graphparity.base.schema import from_data
from graphparity.checks.scorers import compare_scorers
from graphparity.cli.main import main

SMALL = {"batch_sizes": [2], "proposal_lengths": [3]}


def test_the_two_scorers_agree_on_the_whole_grid(tmp_path, capsys):
    assert main(["scorers", "tiny:opt", "-q", "--json", str(tmp_path / "r.json")]) == 0
    stored = json.loads((tmp_path / "r.json").read_text())
    (found,) = from_data(Result, stored, "result", ignore_unknown=True).checks
    grid = {f"batch {size} with {k} proposed" for size in (1, 2, 4, 8, 16) for k in (1, 3, 5)}
    edges = {"ragged proposals", "every proposal empty", "proposals across a block of 32"}
    assert grid | edges <= set(found.coverage.reached) and not found.coverage.missed
    assert found.tally.sensitivity < 1e-3
    assert capsys.readouterr().out.startswith("PASS  tiny:opt")


def test_a_users_own_scorer_passes_in_half_precision_with_its_twin():
    result = compare_scorers("tiny:llama", scorer_doubles.without_a_cache, dtype="bfloat16", **SMALL)
    assert result.ok, result
    assert [found.twin_of for found in result.checks] == [None, "bfloat16"]
    assert "the float32 twin" in result.checks[0].coverage.reached


def test_a_twin_that_is_turned_off_is_a_gap_in_coverage_and_stays_off_in_the_rerun():
    (alone,) = compare_scorers("tiny:llama,layers=1", dtype="bfloat16", twin=False, **SMALL).checks
    assert alone.coverage.missed[0] == "the float32 twin (it was turned off)"
    assert "--no-twin" in shlex.split(alone.rerun)


@pytest.mark.parametrize(
    ("scorer", "kind", "place"),
    [
        ("wraps_at_a_block", "token", "proposals across a block of 32"),
        ("unnormalised", "logprob", "batch 2 with 3 proposed"),
        ("tempered_probabilities", "probability", "batch 2 with 3 proposed"),
        ("no_token_for_an_empty_proposal", "emitted-token", "some proposals empty"),
    ],
)
def test_a_wrong_scorer_is_a_mismatch_in_the_cell_that_shows_it(scorer, kind, place):
    result = compare_scorers("tiny:opt", f"core.checks.scorer_doubles:{scorer}", **SMALL)
    assert result.verdict == "mismatch"
    assert result.findings[0].kind == kind and result.findings[0].place.startswith(place)


def test_the_rerun_command_finds_the_same_mismatch():
    (found,) = compare_scorers("tiny:opt", scorer_doubles.wraps_at_a_block, atol=0.01, **SMALL).checks
    assert found.verdict == "mismatch" and main([*shlex.split(found.rerun)[1:], "-q"]) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scorer": "multiquery"}, "did you mean 'multi-query'"),
        ({"scorer": "batch-expansion"}, "its own reference"),
        ({"scorer": lambda target, proposals: None}, "importable module"),
        (
            {"reference": "core.checks.scorer_doubles:drops_the_bonus"},
            r"logits of the shape \[proposed \+ 1, 264\]",
        ),
        ({"batch_sizes": [0]}, "batch_sizes must list whole numbers"),
        ({"steps": 3}, "unknown option 'steps'"),
        ({"model": "tiny:lfm2"}, "recurrent state"),
    ],
)
def test_a_wrong_request_is_a_usage_error(options, words):
    with pytest.raises(UsageError, match=words):
        compare_scorers(**{"model": "tiny:opt", **SMALL, **options})


@pytest.mark.long
def test_the_two_scorers_agree_on_a_pretrained_model():
    result = compare_scorers("distilbert/distilgpt2", batch_sizes=[1, 4], proposal_lengths=[1, 3])
    assert result.ok, result
