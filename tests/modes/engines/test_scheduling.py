"""What engines show of their schedulers: a real vLLM's journal, a real SGLang's answers, and counters."""

from collections import Counter

import numpy as np
import pytest

from engine_toy import PROMPTS
from graphparity import UsageError, check, check_invariance
from graphparity.base.serving import IDLE, WHOLE, Event, Serving
from graphparity.completions import Completion
from graphparity.judges.evidence import changed_settings, contrast
from graphparity.judges.run import Waiver
from graphparity.mode import parse_mode
from graphparity_modes.engines.driving import Ask
from graphparity_modes.engines.servers.dialect import Answer, witnessed
from graphparity_modes.engines.vllm.evidence import with_paths
from graphparity_modes.serve.narrator import Narrator
from modes.engines import recorded_sglang
from modes.engines.recorded_vllm import recorded


def test_vllms_journal_gives_the_hits_and_preemptions_that_vllm_counted_itself():
    heard = recorded("journal")["crowded"]
    asks = [Ask((1,) * length, heard["steps"]) for length, _ in heard["requests"].values()]
    answers = dict.fromkeys(heard["requests"], Completion([], []))
    paths = [each.paths for each in with_paths(asks, answers, heard["journal"], Narrator(32, (), 4), 0)]
    events = Counter(event for own in paths for path in own for event in path.events)
    assert [len(own) for own in paths] == [heard["steps"]] * 3
    assert events[Event.PREEMPTED_IN_DECODE] + events[Event.PREEMPTED_IN_PREFILL] == heard["preemptions"] > 0
    assert [Event.HIT in own[0].events for own in paths] == [hit > 0 for _, hit in heard["requests"].values()]
    assert paths[0][0].story.startswith("second chunk, of 8 tokens")


@pytest.mark.slow
def test_sglangs_answers_show_its_dtype_its_chunks_its_hits_and_a_prompts_scores():
    facts, trace = recorded_sglang.run(recorded_sglang.Replaying())
    assert (facts.provenance["dtype"], facts.variants) == ("bfloat16", ())
    assert trace.features.items() >= {"prefix cache": True, "chunked prefill": "by 16"}.items()
    assert [trace.paths[row].events for row in (0, 3)] == [(Event.LATER_CHUNK,), (Event.HIT,)]
    # Positions 38 and 40, as scored and as prefills of their own.
    assert np.allclose(trace.token_logprobs[[6, 8]], trace.token_logprobs[[9, 0]], atol=0.15)


@pytest.mark.parametrize(
    ("config", "typed", "dtype", "has_oracle"),
    [
        ({"dtype": "float32"}, "auto", "float16", True),
        ({"torch_dtype": "float32", "model_type": "gemma2"}, "auto", "bfloat16", True),
        ({}, "half", "float16", True),
        ({"dtype": "bfloat16", "quantization_config": {"bits": 4}}, "auto", "bfloat16", False),
    ],
)
def test_sglangs_dtype_and_quantization_are_read_from_the_checkpoint(
    monkeypatch, config, typed, dtype, has_oracle
):
    monkeypatch.setattr("graphparity_modes.engines.servers.sglang._config", lambda model: config)
    client = recorded_sglang.Replaying(
        lambda path, text: text.replace('"dtype": "auto"', f'"dtype": "{typed}"')
    )
    facts, _ = recorded_sglang.run(client)
    assert (facts.provenance["dtype"], not facts.variants) == (dtype, has_oracle)


@pytest.mark.parametrize(("passes", "rows"), [(0, None), (11, None), (12, None), (4, 3), (6, 2)])
def test_a_server_is_credited_only_with_the_rows_that_its_passes_prove(passes, rows):
    answers = [Answer(Completion([0] * 4, []))] * 3
    completions = witnessed([Ask((1,), 4)] * 3, answers, Counter(passes=passes), budget=None, tick=0)
    assert {path.rows for each in completions for path in each.paths} == {rows}


@pytest.mark.parametrize(
    ("reference", "candidate", "waived", "doubt"),
    [
        ({"prefix cache": False}, {"prefix cache": True}, False, None),
        ({"prefix cache": False}, {"prefix cache": IDLE}, True, "was never used"),
        ({"prefix cache": IDLE}, {"prefix cache": True}, False, "no evidence"),
        ({"chunked prefill": IDLE}, {"chunked prefill": "by 16"}, False, None),
        (None, {"KV cache": "auto", "prefix cache": IDLE}, False, "no evidence"),
    ],
)
def test_a_schedulers_feature_counts_once_it_was_used_on_one_side_alone(reference, candidate, waived, doubt):
    doubts = contrast(reference, candidate, Waiver(waived, "waive it")).doubts
    assert [doubt in each.text for each in doubts] == [True] * bool(doubt)


def test_a_cache_that_was_asked_for_and_never_hit_cannot_be_waived_against_another_engine():
    (part,) = parse_mode("vllm(enable_prefix_caching=True)").parts
    changed = changed_settings(None, part.compared_settings())
    assert "never used" in contrast(None, {"prefix cache": IDLE}, Waiver(True, ""), changed).doubts[0].text


@pytest.mark.parametrize(
    ("flag", "proved"), [("--cuda-graph-max-bs-decode 8", True), ("--cuda-graph-backend-prefill full", False)]
)
def test_sglangs_replay_in_decode_proves_no_flag_of_prefill(flag, proved):
    (part,) = parse_mode(f'sglang(args="{flag}")').parts
    changed = changed_settings(part.own_reference().parts[0].compared_settings(), part.compared_settings())
    off = {"graph replay in decode": False, "graph replay in prefill": False}
    assert (
        not contrast(off, off | {"graph replay in decode": True}, Waiver(False, ""), changed).doubts
    ) == proved


def test_each_step_that_is_sent_as_a_prefill_gets_a_salt_of_its_own(toy):
    reference, candidate = toy("sglang"), toy("sglang", "graphs")
    check(
        "toy", f'server("{candidate.url}")', reference=f'server("{reference.url}")', prompts=PROMPTS, steps=3
    ).assert_ok()
    salts = Counter(body["cache_salt"] for _, _, body in reference.requests)
    assert sorted(salts.values()) == [1] * 9 + [3]


@pytest.mark.parametrize(
    ("server", "verdict"),
    [
        (["sglang"], "pass"),
        (["vllm"], "pass"),
        (["sglang", "stale"], "mismatch"),
        (["vllm", "stale"], "mismatch"),
        (["vllm", "jitter"], "unverified"),  # as large as rounding, which nothing here can measure
        (["sglang", "scores-late"], "mismatch"),
    ],
)
def test_on_one_running_server_a_fault_in_decode_or_in_scores_does_not_widen_its_own_limit(
    toy, server, verdict
):
    mode = f'server("{toy(*server).url}")'
    result = check_invariance("toy", mode, relations=["prefill-or-decode"], prompts=PROMPTS, steps=4)
    assert result.verdict == verdict, result


def test_a_running_server_that_shows_no_batch_and_no_hit_passes_neither_relation(toy):
    checks = check_invariance("toy", f'server("{toy("vllm").url}")', prompts=PROMPTS, steps=4).checks
    assert [(each.relation, each.ok) for each in checks] == [
        ("alone or batched", False),
        ("prefill or decode", True),
        ("cold or warm prefix", False),
    ]
    assert checks[1].coverage.unseen[0].startswith("whole or chunked (only a launched server")


@pytest.mark.parametrize(
    ("spec", "serving", "words"),
    [
        ("sglang", Serving(budget=24), "--chunked-prefill-size 24"),
        ('sglang(args="--page-size 16")', Serving(budget=24), "--chunked-prefill-size 32"),
        ('llamacpp(args="-ub 16")', Serving(budget=WHOLE), "{model} -b 512"),
        (
            'server(launch="box run -e A=1 -p 1 -e B=2 vllm-env/python -m sglang.launch_server")',
            Serving(budget=24),
            "-e A=1 -p 1 -e B=2 vllm-env/python -m sglang.launch_server --chunked-prefill-size 24",
        ),
        ('llamacpp(args="--batch-size 64 -t 1")', Serving(budget=WHOLE), "-t 1 -b 512"),
        (
            'server(launch="vllm serve {model}")',
            Serving(budget=24),
            "--max-num-batched-tokens 24 --max-num-seqs 24",
        ),
    ],
)
def test_a_launched_server_is_given_its_budget_by_its_own_flag(spec, serving, words):
    (part,) = parse_mode(spec).parts
    assert " ".join(part.scheduled(serving).words).endswith(words)


def test_a_server_without_a_prefix_cache_has_no_warm_run():
    (part,) = parse_mode('sglang(args="--disable-radix-cache")').parts
    with pytest.raises(UsageError, match="no prefix cache"):
        part.scheduled(Serving(budget=WHOLE))


def test_sglangs_own_reference_has_no_graphs_and_no_speculation_and_serving_reads_its_flags():
    flags = "--page-size 8 --speculative-algorithm NGRAM --chunked-prefill-size=32 --cuda-graph-max-bs 4"
    (part,) = parse_mode(f'sglang(args="{flags}", serving=True)').parts
    assert (
        str(part.own_reference())
        == 'sglang(args="--page-size 8 --chunked-prefill-size=32 --disable-cuda-graph")'
    )
    assert part.traits.serving == Serving(block=8, budget=32)
