"""`server(url=...)`, against loopback servers that misbehave as real ones do."""

import json
import socket
import threading

import pytest

from engine_toy import PROMPTS
from graphparity import UsageError, Verdict, check
from graphparity.base.schema import to_data


def judge(reference, candidate, arguments="", **options):
    options = {"prompts": PROMPTS, "steps": 4, "atol": 0.01} | options
    mode = f'server("{candidate.url}", {arguments})'
    (only,) = check("toy", mode, reference=f'server("{reference.url}")', **options).checks
    return only


def test_sglang_passes_when_its_counters_show_replay_on_the_candidate_alone(toy):
    found = judge(toy("sglang"), toy("sglang", "graphs", "echoes-prompt"), atol=None)
    assert found.ok
    assert "only the candidate used: graph replay in decode" in found.notes
    assert found.evidence["server"] == {"steps": 12, "decode_replays": 3, "decode_eager": 0}
    assert "each step as a prefill" in found.noise.source


def test_a_fault_in_decode_is_a_mismatch_under_the_measured_tolerance(toy):
    found = judge(toy("sglang"), toy("sglang", "graphs", "drift"), atol=None)
    assert found.verdict is Verdict.MISMATCH
    assert min(finding.step for finding in found.findings) == 1


def test_replays_from_before_the_run_are_no_evidence(toy):
    found = judge(toy("sglang"), toy("sglang"))
    assert found.verdict is Verdict.UNVERIFIED
    assert "no evidence" in found.reasons[0]


@pytest.mark.parametrize(
    ("quirk", "advice"), [("graphs", "swap the sides"), ("no-metrics", "waive_evidence")]
)
def test_an_eager_candidate_or_a_silent_reference_leaves_no_evidence(toy, quirk, advice):
    found = judge(toy("sglang", quirk), toy("sglang", "graphs" if quirk == "no-metrics" else "eager"))
    assert found.verdict is Verdict.UNVERIFIED
    assert advice in found.reasons[0]


def test_a_waiver_lets_it_pass_and_shows_in_the_result(toy):
    found = judge(toy("vllm"), toy("vllm"), "waive_evidence=True")
    assert found.ok
    assert any("evidence was waived" in note for note in found.notes)
    assert "the same weights loaded again" in found.coverage.missed


def test_a_waiver_does_not_cover_speculation_that_never_drafted(toy):
    found = judge(toy("vllm"), toy("vllm", "speculates", "no-drafts"), "waive_evidence=True")
    assert found.verdict is Verdict.UNVERIFIED
    assert "nothing was drafted" in found.reasons[0]


@pytest.mark.parametrize(("dialect", "quirk"), [("vllm", "false-values"), ("sglang", "too-few")])
def test_false_values_under_speculation_leave_only_tokens_to_compare(toy, dialect, quirk):
    healthy = judge(toy(dialect), toy(dialect, "speculates", quirk))
    assert healthy.ok
    assert any("only tokens were compared" in note for note in healthy.notes)
    faulty = judge(toy(dialect), toy(dialect, "speculates", quirk, "stale"))
    assert {(finding.kind, finding.step) for finding in faulty.findings} == {("decode-token", 1)}


def test_a_reference_with_false_values_is_no_reference(toy):
    found = judge(toy("vllm", "speculates", "false-values"), toy("vllm"), "waive_evidence=True")
    assert "turn its speculation off" in found.reasons[0]


@pytest.mark.parametrize(
    ("dialect", "quirk", "cause"),
    [
        ("vllm", "capped", "fewer log-probabilities than asked: 5 of 20"),
        ("vllm", "false-values", "fewer log-probabilities than asked: 1 of 20"),
        ("sglang", "too-few", "log-probabilities for 1 of its 4 tokens"),
        ("vllm", "ends-early", "3 of 4 tokens"),
    ],
)
def test_an_answer_that_lacks_something_is_unverified(toy, dialect, quirk, cause):
    found = judge(toy(dialect), toy(dialect, quirk), "waive_evidence=True")
    assert found.verdict is Verdict.UNVERIFIED
    assert "the candidate's server failed" in found.reasons[0]
    assert cause in found.reasons[0]


@pytest.mark.parametrize(
    ("status", "body", "tries", "cause"),
    [
        (429, {"error": {"message": "slow down"}}, 4, "HTTP 429 4 times: slow down"),
        (500, {"object": "error", "message": "CUDA error"}, 1, "HTTP 500: CUDA error"),
        (307, "", 1, "HTTP 307"),
        (200, "<html>a gateway</html>", 1, "no JSON: <html>a gateway"),
        (200, {"choices": []}, 1, "unknown shape"),
    ],
)
def test_an_error_is_unverified_and_only_a_busy_server_is_asked_again(toy, status, body, tries, cause):
    candidate = toy("vllm")
    candidate.failures = [(status, body)] * 9
    found = judge(toy("vllm"), candidate, "waive_evidence=True", prompts=["one"])
    assert found.verdict is Verdict.UNVERIFIED
    assert cause in found.reasons[0]
    assert len(candidate.requests) == tries


def test_a_server_that_is_busy_once_still_passes(toy):
    candidate = toy("sglang", "graphs")
    candidate.failures = [(429, "busy")]
    assert judge(toy("sglang"), candidate).ok


def test_a_nan_is_a_mismatch_in_both_dialects(toy):
    candidate = toy("vllm")
    candidate.failures = [
        (500, {"error": {"message": "Out of range float values are not JSON compliant: nan"}})
    ]
    assert judge(toy("vllm"), candidate).findings[0].kind == "non-finite"
    found = judge(toy("sglang"), toy("sglang", "nan")).findings[0]
    assert (found.kind, found.step) == ("non-finite", 3)


def test_a_healthy_server_that_never_answers_meets_the_deadline(toy):
    found = judge(toy("vllm", "hangs"), toy("vllm"), timeout=6)
    assert "the reference's server failed: it gave no answer within 6 s" in found.reasons[0]


def test_a_port_on_which_nothing_listens_is_unverified(toy):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        mode = f'server("http://127.0.0.1:{reserved.getsockname()[1]}")'
        result = check("toy", mode, reference=f'server("{toy("vllm").url}")', prompts=PROMPTS, atol=0.1)
    assert "never became healthy" in result.checks[0].reasons[0]


def test_a_batch_is_sent_at_once_as_token_ids_under_a_fresh_cache_salt(toy):
    reference, candidate = toy("vllm"), toy("vllm")
    candidate.gate = threading.Barrier(len(PROMPTS))
    assert judge(reference, candidate, "waive_evidence=True").ok
    ours, theirs = ([body for _, _, body in side.requests] for side in (reference, candidate))
    assert sorted(body["prompt"] for body in theirs) == sorted(list(text.encode()) for text in PROMPTS)
    assert all(body["ignore_eos"] and body["repetition_penalty"] == 1 for body in theirs)
    assert len({body["cache_salt"] for body in ours + theirs}) == 2


def test_the_built_workload_fits_a_servers_context(toy):
    candidate = toy("sglang", "graphs")
    assert judge(toy("sglang"), candidate, prompts=None, steps=None).ok
    sent = [body for _, _, body in candidate.requests]
    assert max(len(body["input_ids"]) + body["sampling_params"]["max_new_tokens"] for body in sent) == 90


def test_the_api_key_is_sent_and_reaches_no_report(toy, monkeypatch):
    monkeypatch.setenv("TOY_KEY", "sk-very-secret")
    reference, candidate = toy("vllm"), toy("vllm")
    candidate.failures = [(401, {"error": "sk-very-secret has expired"})]
    found = judge(reference, candidate, 'api_key_env="TOY_KEY"', prompts=["one"])
    assert candidate.requests[0][1]["Authorization"] == "Bearer sk-very-secret"
    assert "Authorization" not in reference.requests[0][1]
    assert "[the API key] has expired" in found.reasons[0]
    assert "very-secret" not in json.dumps(to_data(found))


def test_two_engines_need_an_oracle_or_a_tolerance_and_one_vocabulary(toy):
    with pytest.raises(UsageError, match="no oracle has the weights of the reference"):
        judge(toy("vllm"), toy("sglang", "graphs"), atol=None)
    with pytest.raises(UsageError, match="the same vocabulary"):
        judge(toy("vllm"), toy("sglang", "graphs", "other-tokenizer"))
    assert judge(toy("vllm"), toy("sglang", "graphs")).ok


def test_a_server_that_hides_its_engine_can_be_given_its_dialect(toy):
    assert judge(toy("vllm"), toy("a-gateway"), 'dialect="vllm", waive_evidence=True').ok


def test_a_server_whose_dtype_is_its_own_gets_no_twin(toy):
    found = judge(toy("sglang"), toy("sglang", "graphs"), dtype="bfloat16")
    assert found.ok
    assert found.dtype == ""
    assert "the engine's own options set its dtype" in found.coverage.missed[0]


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_server_of_another_model_is_unverified_even_with_a_waiver(toy, side):
    sides = {"reference": toy("vllm"), "candidate": toy("vllm")}
    sides[side].card |= {"id": "some/other", "root": "some/other"}
    found = judge(*sides.values(), "waive_evidence=True")
    assert found.verdict is Verdict.UNVERIFIED
    assert "serves some/other, not toy" in found.reasons[0]
    assert found.reasons[0].startswith("in the reference") == (side == "reference")


def test_a_served_name_says_which_model_is_meant_and_the_result_names_it(toy):
    candidate = toy("vllm", "speculates")
    candidate.card |= {"id": "prod", "root": "/weights"}
    found = judge(toy("vllm"), candidate, 'served_name="prod", waive_evidence=True')
    assert found.ok
    assert found.provenance["served_model"] == "prod (/weights)"
    assert "the server serves prod (/weights)" in found.notes


@pytest.mark.parametrize(
    ("quirks", "verdict"),
    [((), "pass"), (("ignores-temperature",), "mismatch"), (("ignores-penalties",), "mismatch")],
)
def test_a_server_with_no_oracle_has_its_sampler_held_to_its_own_logits(quirks, verdict, toy):
    mode = f'server(url="{toy("vllm", *quirks).url}")'
    (found,) = check("toy", mode, sampling="temperature=0.7", effort="quick").checks
    assert found.verdict == verdict and "its own top 20" in " ".join(found.notes), found
