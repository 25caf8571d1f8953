import json

import pytest

from checking import small_check
from graphparity.checks.api import check_workload
from graphparity.cli.main import main
from graphparity.results.result import write_json

HALF = {"dtype": "bfloat16", "twin": False, "steps": 2}
SMALL = "tiny:llama,layers=2"
ONE_STEP = {"prompts": ["a"], "steps": 1}
LONGER = ["The ferry left the island at six each morning", "def count_words(text):"]


def half_patch(name):
    return f'patch("half_patches:{name}")'


def checked(name, model=SMALL, **options):
    return small_check(half_patch(name), model, **HALF | options).checks[0]


def blamed(check):
    return [finding.module for finding in check.findings if finding.module]


@pytest.mark.parametrize(
    ("fault", "module"),
    [
        ("attention_scale", "model.layers.1.self_attn"),
        ("wrong_in_decode", "model.layers.1.mlp.up_proj"),
        ("norm_drops_a_column", "model.layers.1.post_attention_layernorm"),
        ("folds_norms_and_breaks_an_mlp", "model.layers.1.mlp.down_proj"),
    ],
)
def test_a_small_fault_is_a_mismatch_that_names_its_module_alone(fault, module):
    check = checked(fault)
    assert (check.verdict, blamed(check)) == ("mismatch", [module])
    assert check.tally.margin > 1


def test_a_patch_to_a_class_does_not_reach_the_plain_modules():
    assert "model.norm" in blamed(checked("every_norm_too_large"))


@pytest.mark.parametrize(
    ("fault", "module"),
    [
        ("rotary_frequencies_rounded", "model.rotary_emb"),
        ("wrong_with_many_keys", "model.layers.0.self_attn"),
    ],
)
def test_a_prompt_that_is_cut_short_still_decodes_at_its_far_position(fault, module):
    batches = [{"requests": [{"prompt": [5 + n * n % 200 for n in range(600)], "steps": 3}]}]
    result = check_workload("tiny:llama,layers=1", half_patch(fault), batches, dtype="bfloat16")
    assert module in blamed(result.checks[0])


def test_a_quick_check_has_no_far_prompt_and_still_judges_modules_at_a_far_position():
    check = checked("rotary_frequencies_rounded", "tiny:llama,layers=1", prompts=None, effort="quick")
    assert max(len(request.prompt) for request in check.workload.requests) < 256
    assert "model.rotary_emb" in blamed(check)


@pytest.mark.parametrize(
    "rewrite", ["rotary_interleaved", "add_and_norm_fused", "logits_shifted", "all_wrapped"]
)
def test_a_rewrite_that_moves_work_between_modules_passes_with_margin(rewrite):
    check = checked(rewrite)
    assert (check.verdict, check.tally.margin < 0.75) == ("pass", True), check.findings
    assert any("modules judged, each on its own input; the worst ratio" in note for note in check.notes)


def test_other_experts_are_a_fault_but_a_near_tied_swap_is_not():
    model = "half_patches:many_experts_model"
    assert "model.layers.0.mlp" in blamed(checked("routing_bias_rounded", model, prompts=LONGER))
    assert blamed(checked("router_in_half_precision", model, prompts=LONGER)) == []


def test_under_another_part_the_patch_is_judged_alone_and_a_note_says_so():
    result = small_check(f"{half_patch('mlp_too_large')}+graph(sizes=[4])", SMALL, **HALF)
    assert "model.layers.1.mlp, worst at request" in repr(result)
    assert "the modules were judged without graph" in repr(result)


def test_modules_that_cannot_be_judged_are_unverified_only_if_they_were_asked_for():
    by_default, asked = checked("cannot_be_watched"), checked("cannot_be_watched", modules=True)
    assert by_default.ok and "hooks are not supported" in " ".join(by_default.coverage.unseen)
    assert asked.verdict == "unverified" and "hooks are not supported" in asked.reasons[0]
    assert "--modules" in asked.rerun.split()


def test_modules_that_are_turned_off_or_do_not_apply_are_never_passed_over_in_silence():
    off = checked("mlps_fused", modules=False)
    assert "drop --no-modules" in " ".join(off.coverage.unseen) and "--no-modules" in off.rerun
    assert "--modules does not apply" in repr(small_check("graph(sizes=[4])", SMALL, modules=True, **HALF))


def test_float32_judges_modules_only_when_asked():
    assert blamed(checked("mlp_too_large", dtype="float32")) == []
    assert blamed(checked("mlp_too_large", dtype="float32", modules=True)) == ["model.layers.1.mlp"]


@pytest.mark.slow
def test_a_wrong_scale_is_found_under_dynamic_quantization():
    pytest.importorskip("torchao")
    mode = 'inject("wrong-quantization-scale", size=0.1)'
    (check,) = small_check(mode, SMALL, quantization="int8-dynamic", steps=2).checks
    assert blamed(check) == [check.evidence["inject"]["module"]]


@pytest.mark.slow
def test_a_mismatch_that_only_the_modules_show_is_explained_and_reproduced(tmp_path):
    result = small_check(half_patch("mlp_too_large"), "tiny:llama,layers=1", **HALF | ONE_STEP)
    assert {finding.kind for finding in result.findings} == {"module"}
    write_json(tmp_path / "result.json", result)
    assert main(["explain", "-q", str(tmp_path / "result.json"), "--json", str(tmp_path / "out.json")]) == 0
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["module"], found["confirmed"]) == ("model.layers.0.mlp", True)
