import json
import shutil
from pathlib import Path

import pytest

from adopted_project import GOLDEN, case, configure, patch
from graphparity.flow import baseline
from graphparity.store.fields import Weights
from graphparity.store.results import read_result


def edit(change):
    data = json.loads(GOLDEN.read_text())
    change(data)
    GOLDEN.write_text(json.dumps(data))


def test_a_file_matches_from_a_subfolder_whatever_became_of_versions_and_workload_generation(
    graphparity, blessed, monkeypatch
):
    edit(lambda data: data["provenance"].update(torch="1.0", hardware="abacus", device="cuda", threads=96))
    monkeypatch.delattr(baseline, "build_workload")
    Path("docs").mkdir()
    monkeypatch.chdir("docs")
    ran = graphparity("golden", "check", "--json", "result.json")
    assert (ran.code, ran.out.split()[:2]) == (0, ["MATCHES", "small"])
    checks = read_result("result.json").checks
    assert [(check.mode, check.tally.steps) for check in checks] == [("eager", 8), (patch("harmless"), 8)]


def test_both_sides_drifting_together_passes_the_live_check_and_is_a_regression(graphparity, blessed):
    Path("upgraded").touch()
    ran = graphparity("gate", "--json", "gate.json")
    checks = json.loads(Path("gate.json").read_text())["checks"]
    assert ran.code == 1
    assert [(c["golden"], c["status"]) for c in checks] == [(False, "pass"), *[(True, "regressed")] * 2]
    assert "the reference itself has moved" in ran.out
    assert GOLDEN.read_bytes() == blessed


def test_a_mode_that_regressed_is_told_from_the_reference(graphparity, blessed):
    configure(case(modes=[patch("skewed")]))
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (1, "REGRESSED")
    assert "eager agrees" in ran.out
    assert "the golden file chose" in ran.out
    assert "rerun: graphparity golden check small" in ran.out


def raise_last_probe(step, anchor):
    anchor["probe_logprobs"][-1] += 0.001


def lower_logprob(step, anchor):
    step["logprob"] = step["top_logprobs"][0] = step["logprob"] - 0.001


def swap_token(step, anchor):
    step["top_ids"][:2] = step["top_ids"][1::-1]
    step["token"] = step["top_ids"][0]


@pytest.mark.parametrize("change", [raise_last_probe, lower_logprob, swap_token])
def test_an_edited_step_is_caught(graphparity, blessed, change):
    edit(lambda data: change(*(data["requests"][1][rows][2] for rows in ("steps", "anchor"))))
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (1, "REGRESSED")
    assert "request 1 (row 1 of a batch of 2), decode step 2" in ran.out


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"steps": 5}, "steps was 4, and is 5"),
        ({"dtype": "bf16"}, 'dtype was "float32", and is "bfloat16"'),
        ({"prompts": ["one prompt", "a third"]}, 'item 2 of prompts was "and another", and is "a third"'),
        ({"atol": 0.1}, 'tolerance was "measured", and is "fixed"'),
    ],
)
def test_a_changed_case_is_stale_and_says_how(graphparity, blessed, keys, said):
    configure(case(**keys))
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (3, "STALE")
    assert f"the case changed: {said}" in ran.out


def test_a_file_with_no_checksum_matches_and_says_what_that_leaves_open(graphparity, blessed):
    assert "checksum" not in graphparity("golden", "check").out
    edit(lambda data: data.pop("limits_checksum"))
    for words in (["golden", "check"], ["gate", "--markdown", "gate.md"]):
        ran = graphparity(*words)
        assert (ran.code, "no checksum covers" in ran.out) == (0, True)
    assert "no checksum covers" in Path("gate.md").read_text()


def test_changed_weights_are_stale_and_not_a_regression(graphparity, blessed):
    Path("retrained").touch()
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (3, "STALE")
    assert "the weights changed" in ran.out


def test_drawn_weights_may_differ_in_their_last_bits_only_on_other_hardware():
    stored = Weights("aa", 100.0, "AVX2")
    assert stored.same_as(Weights("bb", 100.000001, "DEFAULT"))
    assert not stored.same_as(Weights("bb", 100.1, "DEFAULT"))
    assert not stored.same_as(Weights("bb", 100.0, "AVX2"))


def test_a_missing_file_fails_and_is_not_written(graphparity):
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (3, "MISSING")
    assert "`graphparity golden update small`" in ran.out
    assert not GOLDEN.parent.exists()


def test_a_mode_that_crashes_is_unverified(graphparity, blessed):
    configure(case(modes=[patch("crashing")]))
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (3, "UNVERIFIED")
    assert "SIGSEGV" in ran.out


def test_a_known_failure_is_left_out_of_the_replay(graphparity, blessed):
    configure(case(modes=[patch("skewed")]), '[[case.known_failure]]\nreason = "a wrong scale"')
    assert graphparity("golden", "check").code == 0


def test_a_damaged_file_costs_no_other_case_its_result(graphparity, blessed):
    configure(case(name="first"), case())
    Path("golden/first.json").write_bytes(blessed[:900])
    ran = graphparity("golden", "check")
    assert ran.code == 2
    assert "truncated" in ran.out
    assert "1 invalid, 1 matches" in ran.out


def test_golden_answers_are_checked_at_each_replay(graphparity, blessed):
    first = (data := json.loads(blessed))["requests"][0]["steps"][0]
    right = data["texts"][str(first["token"])]
    wrong = next(chr(token) for token in first["top_ids"][1:] if 32 < token < 127)
    one = {"prompts": ["one prompt"], "modes": ["graph(sizes=[1])"]}
    configure(case(name="right", golden_answers=[right], **one))
    assert graphparity("golden", "update").code == 0
    configure(case(name="wrong", golden_answers=[wrong], **one))
    assert graphparity("golden", "update", "--force").code == 0
    ran = graphparity("golden", "check")
    assert ran.code == 1
    assert "request 0, token 0" in ran.out
    assert f"{json.dumps(wrong)} would fit the answer, and was" in ran.out


@pytest.mark.slow
def test_files_pass_on_another_instruction_set_and_thread_count(graphparity):
    cases = case(model="adoption_faults:drawn", dtypes=["float32", "bfloat16"], modes=["graph"], steps=32)
    configure(cases)
    assert graphparity("golden", "update").code == 0
    configure(
        cases + 'env = { ATEN_CPU_CAPABILITY = "default", OMP_NUM_THREADS = 2, OMP_WAIT_POLICY = "passive" }'
    )
    assert graphparity("golden", "check", "--json", "elsewhere.json").code == 0
    assert {check.provenance["hardware"] for check in read_result("elsewhere.json").checks} == {"DEFAULT"}


def test_orphans_are_listed_and_removed_only_by_prune(graphparity, blessed):
    configure(case(), case(name="unselected"))
    kept = [Path("golden", name) for name in ("unselected.json", "pytest/a-test.json", "notes.json")]
    orphan = Path("golden/renamed.json")
    kept[1].parent.mkdir()
    for path in (orphan, *kept):
        shutil.copy(GOLDEN, path)
    kept[2].write_text('{"mine": true}')
    assert "orphan: golden/renamed.json" in graphparity("golden", "check", "small").out
    assert "would remove the orphan" in graphparity("golden", "update", "small", "--prune", "--dry-run").out
    assert orphan.exists()
    assert "removed the orphan" in graphparity("golden", "update", "small", "--prune").out
    assert set(Path("golden").rglob("*.json")) == {GOLDEN, *kept}


@pytest.mark.slow
def test_a_free_run_and_quantization_that_has_no_oracle_replay_too(graphparity):
    configure(
        case(modes=["ngram"], prompts=["abababab"], steps=24), case(name="int8", quantization="int8-dynamic")
    )
    assert graphparity("golden", "update").code == 0
    assert graphparity("golden", "check").code == 0


def test_an_engine_can_be_the_reference_and_its_candidate_must_still_show_a_fast_path(graphparity):
    engine = {"reference": "generate", "prompts": ["abababab"], "steps": 24}
    configure(case(modes=["generate(prompt_lookup_num_tokens=3)"], **engine))
    assert graphparity("golden", "update").code == 0
    configure(case(modes=["generate(disable_compile=True)"], **engine))
    ran = graphparity("golden", "check")
    assert ran.code == 3
    assert "generate agrees" in ran.out
    assert "no evidence that the candidate took a fast path" in ran.out


def test_a_file_with_a_schedule_and_a_weight_update_is_replayed_and_finds_a_stale_copy(graphparity):
    served = {
        "model": "tiny:llama",
        "prompts": None,
        "steps": None,
        "effort": "quick",
        "update_weights": True,
    }
    configure(case(**served, modes=["serve"]))
    assert graphparity("golden", "update").code == 0
    configure(case(**served, modes=['patch("serving_patches:merges_once")']))
    assert graphparity("golden", "check").code == 1
    configure(case(**served | {"update_weights": False}, modes=["serve"]))
    assert "STALE" in graphparity("golden", "check").out


def test_an_exact_file_keeps_every_bit(graphparity):
    configure(case(exact=True))
    assert [graphparity("golden", action).code for action in ("update", "check")] == [0, 0]
    configure(case(exact=True, modes=['inject("unfused-attention")']))
    assert graphparity("golden", "check").code == 1
