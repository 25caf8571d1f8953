import json

import pytest

from checking import TRACED, reasons, small_check
from graphparity import UsageError, check
from graphparity.audit import run_audit
from graphparity.base.serving import Event
from graphparity.checks.api import make_case
from graphparity.cli.main import main
from graphparity.results.result import write_json
from graphparity_modes.faults import serving
from graphparity_modes.faults.library import catalogue

RECURRENT = ["chunk-restarts-state", "hit-keeps-slot-state"]
SPECULATIVE = ["last-chunk-as-verify"]


def served(mode, model="tiny:llama", **options):
    return small_check(mode, model, **{"prompts": None, "steps": None, "effort": "quick"} | options)


def patch(name):
    return f'patch("serving_patches:{name}")'


def test_the_built_workload_reaches_every_event():
    (passed,) = served("serve+ngram", "tiny:mistral").assert_ok().checks
    assert set(passed.evidence["serve"]["events"]) == set(Event) - {Event.ADAPTER_LOADED, Event.INSIDE_IMAGE}


@pytest.mark.parametrize("model", ["tiny:qwen3_5_text", "tiny:lfm2", "tiny:bamba", "tiny:deepseek_v3"])
def test_state_goes_through_chunks_hits_and_preemption(model):
    (passed,) = served("serve", model).assert_ok().checks
    assert {Event.LATER_CHUNK, Event.HIT, Event.PREEMPTED_IN_DECODE} <= set(
        passed.evidence["serve"]["events"]
    )


@pytest.mark.parametrize(
    "mode", ["serve+graph", "tp(size=2)+serve", "serve(block=7, budget=5, prefix_cache=False)"]
)
def test_it_stacks_and_takes_odd_settings(mode):
    served(mode).assert_ok()


@pytest.mark.long
def test_it_stacks_with_a_compiler():
    served(f"serve+{TRACED}", "tiny:llama,layers=1").assert_ok()


def test_a_second_chunk_that_restarts_the_state_is_named_as_that():
    result = served(f"{patch('second_chunk_forgets')}+serve", "tiny:qwen3_5_text")
    assert result.verdict == "mismatch"
    assert any("second chunk" in (finding.schedule or "") for finding in result.findings)


@pytest.mark.long
def test_decodes_misread_beside_a_prefill_are_found_and_explained_with_few_requests(tmp_path):
    write_json(tmp_path / "result.json", served(f"{patch('decodes_read_the_last_rows')}+serve"))
    assert main(["explain", "-q", str(tmp_path / "result.json"), "--json", str(tmp_path / "why.json")]) == 0
    found = json.loads((tmp_path / "why.json").read_text())
    (batch,) = found["workload"]["batches"]
    assert (len(batch["requests"]) <= 5, found["module"]) == (True, "model.layers.1.self_attn.q_proj")


def test_a_scheduler_that_had_nothing_to_do_is_unverified():
    assert "cut, mixed and shared nothing" in reasons(small_check("serve", prompts=["Seven"]))


def test_a_pool_too_small_for_one_request_is_refused():
    with pytest.raises(UsageError, match="one request needs 3 blocks"):
        check("tiny:llama", "serve(blocks=2)", prompts=[[1] * 40], steps=2)


def serving_faults():
    own = [name for name in catalogue() if hasattr(serving, name.replace("-", "_"))]
    return [name for name in own if name not in RECURRENT + SPECULATIVE]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mode", "names"),
    [
        ("tiny:mistral", "serve", serving_faults()),
        ("tiny:qwen3_5_text", "serve", RECURRENT),
        ("tiny:llama", "serve+ngram", SPECULATIVE),
    ],
)
def test_the_audit_catches_every_serving_fault(model, mode, names):
    audit = run_audit(make_case(model, mode, effort="quick", update_weights=True), names)
    found = {trial.change.name: str(trial.measured) for trial in audit.trials}
    assert found == {name: "quiet" if catalogue()[name].harmless else "caught" for name in names}
