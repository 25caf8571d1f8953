from dataclasses import replace

import numpy as np
import pytest

from graphparity import UsageError, check
from graphparity.base.words import silent
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity.flow.side import run_side
from graphparity.mode import parse_mode
from graphparity.runner import RunSpec
from graphparity_modes.speculation.proposers import NgramProposer

PROMPTS = ["The tide goes out twice", "def f(x):", "one two one two one"]
DRAFT = 'draft(model="tiny:llama,layers=2", k=3)'


def run(mode, workload, guide=None):
    case = make_case("tiny:llama", DRAFT)
    return run_side(RunSpec(case, parse_mode(mode)), lambda facts, encode: (workload, guide), silent).trace


def one_batch(steps=32, stop_ids=()):
    return Workload((Batch(tuple(Request(tuple(text.encode()), steps, stop_ids) for text in PROMPTS)),))


def test_speculation_equals_plain_decoding_for_32_tokens_with_every_kind_of_round():
    result = check("tiny:llama", ["ngram", DRAFT, f"{DRAFT}+graph(sizes=[2,4])"], prompts=PROMPTS)
    assert result.ok, result
    for found, name in zip(result.checks, ("ngram", "draft", "draft"), strict=True):
        assert (found.tally.steps, found.tally.ties) == (3 * 32, 0)
        assert all(found.evidence[name]["rounds_accepting"].values())
    assert all(result.checks[2].evidence["graph"]["replays"].values())


def test_the_guides_tokens_steer_neither_proposals_nor_output():
    plain = run("eager", one_batch())
    misleading = replace(plain.guide(), tokens=(plain.tokens + 1) % 264)
    trace = run(DRAFT, one_batch(), misleading)
    assert not trace.forced
    np.testing.assert_array_equal(trace.tokens, plain.tokens)
    assert trace.counts["draft"]["accepted"] == 0  # rounds that nothing compared are no evidence


def test_a_stop_inside_an_accepted_burst_ends_the_request_there():
    stop = int(run("eager", one_batch()).tokens[2])
    plain = run("eager", one_batch(stop_ids=(stop,)))
    trace = run('draft(model="tiny:llama", k=5)', one_batch(stop_ids=(stop,)), plain.guide())
    assert trace.counts["draft"]["stops_inside_a_burst"] >= 1
    np.testing.assert_array_equal(trace.offsets, plain.offsets)
    np.testing.assert_array_equal(trace.tokens, plain.tokens)


def test_a_draft_that_is_never_rejected_is_unverified_and_its_cache_keeps_in_step():
    (found,) = check("tiny:llama", 'draft(model="tiny:llama")', prompts=PROMPTS, steps=12).checks
    assert found.verdict == "unverified" and "no proposal rejected" in found.reasons[0]


def test_a_run_with_nothing_accepted_is_unverified():
    (found,) = check("tiny:llama", "ngram", prompts=["abc"], steps=3).checks
    assert found.verdict == "unverified"
    assert any("no proposal accepted" in reason for reason in found.reasons)


def test_a_draft_with_a_shorter_context_falls_silent_beyond_it():
    result = check(
        "tiny:llama",
        'draft(model="modes.speculation.draft_doubles:short_context")',
        prompts=[*PROMPTS, "a", "It"],
    )
    assert result.ok, result
    assert result.checks[0].evidence["draft"]["steps"] < 60


def test_proposals_cross_a_sliding_window():
    prompts = [("the window slides " * 3)[:length] for length in (27, 30, 33)]
    result = check("tiny:mistral", 'draft(model="tiny:mistral,layers=2", k=5)', prompts=prompts, steps=16)
    assert result.ok, result


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([9, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2]),  # the longest match wins over an earlier short one
        ([5, 5], [5]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_a_lookup_proposes_what_followed_the_longest_match(tokens, expected):
    assert NgramProposer(longest=3).look_up(tokens, 3) == expected


def test_a_lookup_takes_no_match_shorter_than_its_least():
    assert NgramProposer(longest=3, shortest=2).look_up([1, 2, 3, 1], 3) == []


@pytest.mark.parametrize(
    ("model", "mode", "words"),
    [
        ("tiny:lfm2", "ngram", "recurrent state, which cannot roll back"),
        ("modes.speculation.draft_doubles:recurrent", "ngram", "recurrent state, which cannot roll back"),
        ("tiny:llama", 'draft(model="tiny:lfm2")', "recurrent state"),
        (
            "tiny:llama",
            'draft(model="modes.speculation.draft_doubles:other_vocabulary")',
            "has 300 tokens and tiny:llama has 264",
        ),
        ("tiny:llama", 'draft(model="./no-such-folder")', "no such folder"),
        ("tiny:llama", "draft", "draft needs 'model'"),
        ("tiny:llama", "ngram(k=0)", "from 1 to 32"),
        ("tiny:llama", "ngram(lookup=0)", "lookup_min <= lookup"),
        ("tiny:llama", f"ngram+{DRAFT}", "cannot be combined"),
        ("tiny:llama", 'draft(model="tiny:llama", tp=2)', "cannot use 2 ranks when the target uses 1"),
    ],
)
def test_what_cannot_speculate_is_refused(model, mode, words):
    with pytest.raises(UsageError, match=words):
        check(model, mode, prompts=["ab"], steps=2, atol=0.1)


@pytest.mark.long
def test_ngram_with_compile_passes():
    result = check("tiny:llama,layers=1", "ngram(k=3)+compile", prompts=PROMPTS[2:], steps=40)
    assert result.ok, result


@pytest.mark.long
def test_gpt2_with_a_distilgpt2_draft_equals_plain_decoding():
    mode = 'draft(model="distilbert/distilgpt2", k=3)'
    (found,) = check("openai-community/gpt2", mode, prompts=PROMPTS[:2], seed=1).checks
    assert found.ok and (found.tally.steps, found.tally.ties) == (64, 0), found.reasons
