"""`vllm(...)` and `compare_logprobs(engine="vllm")`, on a stand-in. test_real_vllm.py runs the real one."""

import enum
import importlib.util
import json
from pathlib import Path

import pytest

from engine_toy import PROMPTS
from graphparity import ParityError, UsageError, Verdict, check, compare_logprobs
from graphparity.results.result import write_json
from graphparity.store.results import read_result
from graphparity_modes.engines.vllm.evidence import weigh_counts
from graphparity_modes.engines.vllm.part import Vllm
from modes.engines.recorded_vllm import recorded


class CompilationMode(enum.IntEnum):
    VLLM_COMPILE = 3


@pytest.fixture
def starts(monkeypatch, tmp_path, request):
    """Puts the stand-in on the path. Returns what each engine was started with."""
    journal = tmp_path / "journal"
    journal.touch()
    monkeypatch.syspath_prepend(Path(__file__).parent / "vllm_double")
    monkeypatch.setenv("TOY_JOURNAL", str(journal))
    # A bare worker imports torch anew, which costs seconds. The tests of its environment keep it.
    is_bare = any(words in request.node.name for words in ("reach_vllm_untouched", "sees_the_accelerators"))
    monkeypatch.setattr(Vllm, "preloads", not is_bare)
    return lambda: [json.loads(line) for line in journal.read_text().splitlines()]


def judge(mode, **options):
    (only,) = check("toy", mode, **{"prompts": PROMPTS, "steps": 4, "atol": 0.01} | options).checks
    return only


def test_the_keys_reach_vllm_untouched_and_the_baseline_is_eager(starts, tmp_path):
    fast = {"compilation_config": {"mode": CompilationMode.VLLM_COMPILE}, "additional_config": {"a": 1}}
    shared = {"max_model_len": 96, "hf_overrides": {"name": Path("x")}}
    keys = {"model_name": "toy", "waive_evidence": True, **fast, **shared}
    result = compare_logprobs(keys, PROMPTS, engine="vllm")
    baseline, candidate = starts()
    assert baseline["pid"] != candidate["pid"]
    assert candidate["keys"].items() >= {"compilation_config": {"mode": 3}, "dtype": "auto"}.items()
    assert candidate["keys"]["hf_overrides"] == {"name": repr(Path("x"))}
    kept = {key: value for key, value in candidate["keys"].items() if key not in fast}
    assert baseline["keys"] == kept | {"enforce_eager": True}
    (found,) = result.checks
    assert found.dtype == "bfloat16"
    assert "the reference ran without additional_config, compilation_config" in found.notes
    write_json(tmp_path / "result.json", result)
    assert read_result(tmp_path / "result.json").ok


def test_each_side_has_its_own_variables_and_sees_the_accelerators(starts, monkeypatch):
    monkeypatch.setenv("TOY_OFF", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert judge('vllm(env={"TOY_OFF": None}, reference_env={"TOY_ON": "1"}, waive_evidence=True)').ok
    names = {"TOY_OFF", "TOY_ON", "CUDA_VISIBLE_DEVICES"}
    assert [start["env"].keys() & names for start in starts()] == [{"TOY_OFF", "TOY_ON"}, set()]


@pytest.mark.parametrize("runner", ["V1", "V2", "V2 alone"])
def test_forcing_keeps_the_model_runner_and_compares_past_a_flip(starts, runner):
    found = judge('vllm(env={"TOY_QUIRKS": "stale"})', env={"TOY_RUNNER": runner})
    assert (found.tally.steps, found.tally.differing) == (12, 9)
    assert [start["v2"] for start in starts()] == [runner != "V1"] * 2


def test_a_free_run_is_compared_up_to_its_first_flip(starts):
    assert judge('vllm(env={"TOY_QUIRKS": "stale"}, force=False)').tally.steps == 6


def test_a_forced_run_still_tries_the_engines_own_sampler(starts):
    found = judge('vllm(env={"TOY_QUIRKS": "bad-sampler"})')
    assert {(finding.kind, finding.step) for finding in found.findings} == {("emitted-token", 3)}


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ('vllm(env={"TOY_QUIRKS": "never-compiles"}, waive_evidence=True)', "ran its model eagerly"),
        ('vllm(reference_env={"TOY_QUIRKS": "always-compiles"})', "in the reference, vLLM compiled"),
        ("vllm(cudagraph_capture_sizes=[1,2])", "replayed no graph on cpu"),
        ('vllm(env={"TOY_QUIRKS": "stale ignores-processors"})', "force=False"),
    ],
)
def test_a_side_that_did_not_run_as_asked_is_unverified(starts, mode, cause):
    found = judge(mode)
    assert found.verdict is Verdict.UNVERIFIED
    assert cause in found.reasons[0]


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ('additional_config={"graph_config": {"enabled": True}}', "additional_config.graph_config.enabled"),
        ('env={"PLUGIN_FUSION": "1", "VLLM_PORT": "9"}', "the variable PLUGIN_FUSION"),
        ('reference_env={"PLUGIN_FUSION": "0"}', "the variable PLUGIN_FUSION"),
    ],
)
def test_compilation_does_not_prove_a_plugins_option(starts, options, setting):
    found = judge(f"vllm({options})")
    assert found.verdict is Verdict.UNVERIFIED
    assert f"no evidence that {setting} took effect" in found.reasons[0]
    assert "only the candidate used: compilation" in found.notes


def test_limits_and_shared_options_need_no_proof(starts):
    mode = 'vllm(max_model_len=96, additional_config={"a": 1}, env={"CUDA_VISIBLE_DEVICES": "1"})'
    assert judge(mode, reference='vllm(enforce_eager=True, additional_config={"a": 1})').ok


@pytest.mark.parametrize(
    ("variables", "batch_size", "said"),
    [
        ({"TOY_QUIRKS": "rounds"}, 1, "the variable TOY_QUIRKS changed the numbers"),
        ({"TOY_QUIRKS": "rounds"}, 3, "use a batch size of 1"),
        ({"TOY_QUIRKS": "rounds", "PLUGIN": "1"}, 1, "differs in nothing else, or"),
        ({"TOY_QUIRKS": "unheard-of"}, 1, "no evidence that the variable TOY_QUIRKS took effect"),
    ],
)
def test_other_numbers_prove_a_setting_only_if_nothing_else_explains_them(
    starts, variables, batch_size, said
):
    found = judge(f"vllm(env={variables})", reference="vllm", batch_size=batch_size)
    assert found.verdict is (Verdict.PASS if "changed" in said else Verdict.UNVERIFIED)
    assert said in " ".join(found.reasons + found.notes)


def test_compare_logprobs_raises_on_a_fault(starts):
    with pytest.raises(ParityError, match="MISMATCH"):
        compare_logprobs({"model": "toy", "env": {"TOY_QUIRKS": "stale"}}, PROMPTS, engine="vllm")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"compilation_config": {"cudagraph_mod": "FULL"}}, "did you mean 'cudagraph_mode'"),
        ({"max_model_length": 64}, "did you mean 'max_model_len'"),
        ({"enforce_eager": True}, "leaves no fast path"),
        ({"hf_overrides": lambda config: config}, "top level of a module"),
    ],
)
def test_a_wrong_key_is_refused_before_any_engine_starts(starts, keys, message):
    with pytest.raises(UsageError, match=message):
        compare_logprobs({"model": "toy", **keys}, PROMPTS, engine="vllm")
    assert starts() == []


def test_noise_comes_from_harmless_changes_when_the_oracle_holds_another_model(starts):
    (found,) = check("tiny:llama", 'vllm(env={"TOY_QUIRKS": "drift"})', prompts=PROMPTS, steps=4).checks
    assert found.verdict is Verdict.MISMATCH
    assert "one request at a time; no oracle: tiny:llama is not the reference's model" in found.noise.source


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_missing_vllm_is_unavailable():
    found = judge("vllm")
    assert found.unavailable
    assert "vLLM is not installed" in found.reasons[0]


@pytest.mark.parametrize(
    ("calls", "waived", "trusted"),
    [
        ([{"replays": 9}, {"replays": 9}], False, True),
        ([{"replays": 9}, {"replays": 0}], False, False),
        ([{"replays": 0}], True, False),
        ([{}], False, False),
        ([{}], True, True),
    ],
)
def test_captured_graphs_count_only_when_every_worker_replayed_them(calls, waived, trusted):
    real = recorded("offline")["compiled"]["report"]
    reports = [real | {"device": "npu:0", "captures": 4, "calls": each} for each in calls]
    assert (not weigh_counts(Vllm(waive_evidence=waived), reports, captures_graphs=True).doubts) == trusted


@pytest.mark.parametrize(
    ("asked", "final", "kinds", "doubt"),
    [
        ("FULL", "FULL", ["full"], None),
        ("FULL", "FULL_DECODE_ONLY", ["full"], "lowered the graph mode to FULL_DECODE_ONLY"),
        ("FULL_DECODE_ONLY", "PIECEWISE", ["piecewise"], "lowered the graph mode to PIECEWISE"),
        (2, "FULL", ["piecewise"], "replayed no full graph"),
        ("FULL_AND_PIECEWISE", "FULL_AND_PIECEWISE", ["full"], "replayed no piecewise graph"),
        (None, "PIECEWISE", ["piecewise"], None),
    ],
)
def test_a_replay_proves_only_its_own_graph_mode(asked, final, kinds, doubt):
    calls = {"replays": 9, **{f"{kind}_replays": 9 for kind in kinds}}
    report = recorded("offline")["compiled"]["report"] | {
        "device": "cuda:0",
        "calls": calls,
        "graph_mode": final,
    }
    part = Vllm({"compilation_config": {"cudagraph_mode": asked}}, waive_evidence=True)
    assert [doubt in each for each in weigh_counts(part, [report], captures_graphs=True).doubts] == [
        True
    ] * bool(doubt)


@pytest.mark.parametrize(
    ("own", "calls", "doubt"),
    [
        ({}, {}, "names no device, so nothing that it ran can be seen; name a function"),
        ({"proof": "plugin:run"}, {"plugin:run": 0}, "plugin:run did not run"),
        ({"proof": "plugin:run"}, {"plugin:run": 3}, None),
    ],
)
def test_a_device_that_cannot_be_named_is_unverified_until_its_plugin_gives_a_proof(own, calls, doubt):
    report = recorded("offline")["eager"]["report"] | {"device": "", "calls": calls}
    assert [doubt in each for each in weigh_counts(Vllm(**own), [report], False).doubts] == [True] * bool(
        doubt
    )


SHARDED = {
    "tensor_parallel_size": 2,
    "enable_expert_parallel": True,
    "additional_config": {"shared_dp": True},
}
OFFLOADED = {"offload_backend": "prefetch", "offload_group_size": 8, "offload_params": {"up", "down"}}


@pytest.mark.parametrize(
    ("keys", "keyword"),
    [
        ({"cudagraph_capture_sizes": [1, 2, 4, 8]}, {}),
        (SHARDED | {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}, {"waive_evidence": True}),
        (SHARDED | {"enforce_eager": True}, {"waive_evidence": True}),
        (
            {"block_size": 128, "additional_config": {"xlite_graph_config": {"enabled": True}}},
            {"waive_evidence": True},
        ),
        (OFFLOADED | {"enforce_eager": True}, {"candidate_only": ["offload_*"]}),
    ],
)
def test_each_kind_of_call_in_a_plugins_tests_needs_at_most_one_keyword(starts, monkeypatch, keys, keyword):
    monkeypatch.setenv("TOY_QUIRKS", "plugin")
    assert compare_logprobs({"model_name": "toy", **keys}, PROMPTS, engine="vllm", **keyword).ok
    assert not any(key.startswith("offload") for key in starts()[0]["keys"])


def test_a_chosen_baseline_can_keep_the_plugins_config(starts):
    shared = {"additional_config": {"a": 1}}
    assert compare_logprobs({"model": "toy", **shared}, PROMPTS, engine="vllm", baseline=shared).ok
    assert [start["keys"]["additional_config"] for start in starts()] == [{"a": 1}] * 2


@pytest.mark.parametrize("key", ["max_model_len", "offload_backend"])
def test_an_engines_key_leads_to_the_engine_and_not_to_its_removal(key):
    with pytest.raises(UsageError, match='add engine="vllm"'):
        compare_logprobs({"model": "tiny:llama", "cudagraph_capture_sizes": [4], key: 64}, PROMPTS)


def test_tritons_float32_is_exact_on_both_sides(starts, monkeypatch):
    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)
    assert judge("vllm").provenance["triton_float32"] == "ieee"
    assert [start["env"]["TRITON_F32_DEFAULT"] for start in starts()] == ["ieee"] * 2


def test_a_planned_batch_that_was_not_seen_to_form_is_a_gap_in_coverage(starts):
    assert "decode with several rows" in judge("vllm").coverage.missed


def test_settings_can_be_set_one_by_one_inside_a_table():
    part = Vllm({"compilation_config": {"mode": 3, "custom_ops": ["all"]}, "block_size": 32}, env={"A": "1"})
    switches = part.switches()
    assert part.switched(switches) == part
    del switches["compilation_config.mode"], switches["$A"]
    assert part.switched(switches) == Vllm({"compilation_config": {"custom_ops": ["all"]}, "block_size": 32})


@pytest.mark.parametrize("reference", [None, "vllm"])
@pytest.mark.parametrize(
    ("proof", "verdict"), [("plugin:native", "pass"), ("plugin:attention", "unverified")]
)
def test_a_proof_counts_only_if_the_reference_does_not_call_it(
    starts, monkeypatch, reference, proof, verdict
):
    monkeypatch.setenv("TOY_QUIRKS", "plugin")
    mode = f'vllm(additional_config={{"xlite_graph_config": {{"a": 1, "b": 2}}}}, proof="{proof}")'
    assert judge(mode, reference=reference).verdict == verdict
