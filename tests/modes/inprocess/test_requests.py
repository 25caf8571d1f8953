"""Requests that differ: second turns, adapters, images, penalties and seeds."""

import json
from pathlib import Path

import pytest
import torch

from checking import MEMO, reasons, small_check
from graphparity import UsageError, check
from graphparity.audit import run_audit
from graphparity.base.serving import Event
from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.cli.main import main
from graphparity_modes.models.adapters import applied, read_adapter
from graphparity_modes.models.tiny import build_tiny

SMALL = "tiny:llama,layers=1"


def caught(model, mode, names, **options):
    audit = run_audit(
        make_case(model, mode, effort="quick", **options), names, memo=MEMO, with_fixed_rule=False
    )
    return {trial.change.name for trial in audit.trials if trial.measured == "caught"}


def test_the_default_check_catches_faults_of_a_kept_cache():
    names = {"second-turn-feeds-old-tokens", "reset-cache-keeps-length"}
    assert caught(SMALL, "graph", names) == names


@pytest.mark.slow
def test_a_second_turn_that_restarts_a_recurrent_state_is_caught():
    assert caught("tiny:lfm2", "serve", ["second-turn-restarts-state"]) == {"second-turn-restarts-state"}


@pytest.mark.slow
def test_faults_in_the_bookkeeping_of_adapters_and_images_are_caught():
    names = {
        *("adapter-table-stale", "slot-keeps-adapter", "prefix-ignores-adapter", "prefix-ignores-image"),
        *("image-known-by-size", "chunk-restarts-image", "decode-forgets-image-positions"),
    }
    assert caught("tiny:qwen2_vl,layers=1", "serve", names, adapters=3) == names


@pytest.mark.slow
def test_penalties_on_the_wrong_rows_and_a_seed_that_depends_on_its_batch_are_caught():
    names = {"penalties-on-other-rows", "penalty-counts-padding", "seed-depends-on-batch"}
    assert caught(SMALL, "graph", names, sampling="temperature=0.8") == names


def test_a_batched_lora_kernel_is_plugged_in_and_judged():
    modes = [f'patch("lora_kernels:{name}")' for name in ("install", "install_with_first_row_s_adapter")]
    right, wrong = small_check(modes, SMALL, adapters=2, steps=2).checks
    assert right.ok and "rows with other adapters in one batch" in right.coverage.reached, right
    assert wrong.verdict == "mismatch"


def test_a_lora_kernel_with_no_adapter_to_run_is_refused():
    with pytest.raises(UsageError, match="add --adapters 3"):
        small_check('patch("lora_kernels:install")', SMALL)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}])
def test_an_adapter_s_folder_means_what_it_means_to_peft(tmp_path, options):
    peft, tokens = pytest.importorskip("peft"), torch.tensor([[5, 9, 2, 7]])
    config = peft.LoraConfig(
        r=4, lora_alpha=9, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options
    )
    (theirs := peft.get_peft_model(build_tiny(SMALL), config).eval()).save_pretrained(tmp_path)
    model = build_tiny(SMALL).eval()
    with torch.no_grad(), applied(read_adapter(str(tmp_path), model), model):
        torch.testing.assert_close(model(tokens).logits, theirs(tokens).logits)
    assert not torch.allclose(model(tokens).logits, theirs(tokens).logits, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"adapter": "no/such/folder"}, "cannot be read"), ({"images": True}, "takes no images; drop --images")],
)
def test_an_input_that_the_model_cannot_take_is_refused(options, said):
    with pytest.raises(UsageError, match=said):
        small_check("graph", SMALL, **options)


def test_a_side_that_lacks_adapters_says_so_and_drops_nothing():
    assert "cannot be given" in reasons(small_check("generate_batch", SMALL, adapters=2, reference="eager"))


@pytest.mark.long
def test_adapters_and_images_go_through_a_golden_file_and_explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = '[[case]]\nname = "vision"\nmodel = "tiny:llava,layers=1"\neffort = "quick"\n'
    case += "adapters = 3\nmode = '{}'"
    Path("graphparity.toml").write_text(case.format("graph"))
    assert main(["golden", "update", "-q"]) == 0
    stored = [
        each.get("inputs", {}) for each in json.loads(Path("golden/vision.json").read_text())["requests"]
    ]
    assert all(any(each.get(name) for each in stored) for name in ("adapter", "images", "conversation"))
    Path("graphparity.toml").write_text(case.format('inject("slot-keeps-adapter")'))
    assert main(["golden", "check", "-q", "--json", "result.json"]) == 1
    assert main(["explain", "result.json", "-q", "--budget", "60"]) == 0
    assert "seeded:" in Path("test_result_reproduction.py").read_text()


@pytest.mark.slow
def test_a_second_turn_of_mamba_is_wrong_in_generate():
    result = check("tiny:mamba,layers=1", "generate", effort="quick")
    (found,) = result.checks
    wrong = {found.workload.requests[each.request].inputs.conversation for each in result.findings}
    assert result.verdict == "mismatch" and all(wrong), result


def test_a_change_to_the_text_s_attention_leaves_the_vision_tower_alone():
    assert check("tiny:llava,layers=1", 'inject("own-causal-mask")', effort="quick").ok


def test_under_a_scheduler_a_chunk_ends_inside_an_image():
    (found,) = run_case(
        make_case("tiny:qwen2_vl,layers=1", "serve", effort="quick", adapters=3), memo=MEMO
    ).checks
    assert found.ok and Event.INSIDE_IMAGE in found.evidence["serve"]["events"], found
