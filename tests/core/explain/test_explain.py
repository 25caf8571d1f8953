import json
import subprocess
import sys

import pytest

from checking import TRACED, patch, small_check
from graphparity import UsageError, check_workload
from graphparity.base.judgement import Finding
from graphparity.base.words import silent
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity.cli.main import main
from graphparity.explain import stages
from graphparity.explain.explanation import reproduction_source
from graphparity.explain.ingredient import drop_parts, try_compiler_stages
from graphparity.explain.locate import locate
from graphparity.explain.rerunner import Rerunner
from graphparity.explain.shrink import Shrinker, trigger_in_words
from graphparity.mode import parse_mode
from graphparity.results.check import Check, Verdict
from graphparity.results.result import write_json

ONE_STEP = {"prompts": ["The"], "steps": 1}


def explained(tmp_path, result, *flags):
    write_json(tmp_path / "my-result.json", result)
    code = main(
        ["explain", "-q", str(tmp_path / "my-result.json"), "--json", str(tmp_path / "out.json"), *flags]
    )
    return code, json.loads((tmp_path / "out.json").read_text())


def failing(mode, **options):
    (check,) = small_check(mode, **options).checks
    assert check.findings, check
    rerunner = Rerunner(check.case, 900, silent)
    return rerunner, check.workload, rerunner.mode


@pytest.mark.slow
def test_explain_answers_all_five_questions(tmp_path, capsys):
    prompts = ["aa", "bb", "cc", "dd", "The sea", "ee", "ff", "gg", "def", "Seven", "hh"]
    mode = f"{patch('fused_norm')}+{patch('needs_four_then_three')}"
    code, found = explained(tmp_path, small_check(mode, prompts=prompts, batch_size=4, steps=3))
    assert (code, found["flaky"], found["confirmed"]) == (0, False, True)
    assert [len(batch["requests"]) for batch in found["workload"]["batches"]] == [4, 3]
    assert (found["needed"], found["module"]) == (patch("needs_four_then_three"), "model.layers.2.mlp")
    assert "then a batch of 3 (up to 2 prompt tokens); fails at decode step 1" in capsys.readouterr().out

    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-o",
        "pythonpath=tests",
        found["reproduction"],
    ]
    run = subprocess.run([*command, "--rootdir", "."], capture_output=True, text=True)
    assert (run.returncode, "MISMATCH" in run.stdout) == (1, True), run.stdout


def test_a_fault_in_one_module_is_shrunk_named_and_reproduced(tmp_path):
    code, found = explained(tmp_path, small_check(patch("weights_in_place"), prompts=["a", "b"], steps=1))
    assert (code, found["confirmed"], found["module"]) == (0, True, "model.layers.1.mlp.down_proj")
    assert found["trigger"] == "the least that fails is a batch of 1; fails at prefill"
    assert [layer["error"] > layer["limit"] for layer in found["layers"]] == [False, True, True]
    assert "'prompt': [97]" in (tmp_path / "test_my_result_reproduction.py").read_text()


@pytest.mark.slow
def test_a_fault_that_comes_and_goes_is_flaky_with_its_rate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, found = explained(tmp_path, small_check(patch("every_other_process"), prompts=["a"], steps=1))
    assert (found["flaky"], found["failures"], found["runs"]) == (True, 4, 8)
    assert "flaky: it failed in 4 of 8 reruns (50%)" in capsys.readouterr().out


def test_a_spent_budget_or_an_interruption_still_prints_what_is_known(tmp_path, monkeypatch, capsys):
    result = small_check(patch("whole_class"), **ONE_STEP)
    code, found = explained(tmp_path, result, "--budget", "0.001")
    assert (code, found["module"], found["confirmed"]) == (3, None, False)
    assert "cut short" in capsys.readouterr().out

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(stages, "Shrinker", interrupt)
    code, found = explained(tmp_path, result)
    assert (code, found["failures"], found["stopped"]) == (130, 2, "it was interrupted")
    assert "yes: it failed in 2 of 2 reruns" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "truncated, or not JSON"),
        ("[]", "not a graphparity result"),
        ('{"schema": 1, "checks": []}', "no mismatch"),
    ],
)
def test_a_file_with_nothing_to_explain_is_a_usage_error(tmp_path, content, message, capsys):
    (tmp_path / "r.json").write_text(content)
    assert main(["explain", str(tmp_path / "r.json")]) == 2
    assert message in capsys.readouterr().err


def test_shrinking_keeps_the_one_earlier_batch_and_the_position_that_a_fault_needs():
    def fails(workload):
        sizes = [len(batch.requests) for batch in workload.batches]
        for index, (numbers, batch) in enumerate(workload.numbered()):
            for number, request in zip(numbers, batch.requests, strict=True):
                if max(sizes[:index], default=0) >= 5 and request.positions >= 40 and request.steps > 1:
                    kept.append(workload)
                    return Finding("test", "", number, 1)
        return None

    kept = []
    shapes = [(2, 9), (3, 9), (8, 9), (2, 9), (1, 9), (4, 100), (9, 9)]
    workload = Workload(tuple(Batch((Request((1,) * length, 6),) * rows) for rows, length in shapes))
    Shrinker(workload, fails(workload), fails).shrink()
    assert trigger_in_words(kept[-1], Finding("test", "", 5, 1)) == (
        "a batch of 5, then a batch of 1 (39 prompt tokens); fails at decode step 1"
    )


@pytest.mark.parametrize(
    ("mode", "module"),
    [
        ('inject("attention-scale")+graph(sizes=[4])', "model.layers.1.self_attn"),
        ('inject("stride-ignored")', "lm_head"),
        ('inject("padding-in-scale")+graph(sizes=[4])', None),
        (patch("folds_scales_and_breaks_layer_2"), "model.layers.2.mlp.down_proj"),
        (patch("wrong_token"), None),
    ],
)
def test_the_place_is_the_module_at_fault_or_none(mode, module):
    location = locate(*failing(mode))
    assert location.module == module, location.place
    assert location.place.startswith("could not localise") == (module is None)


@pytest.mark.long
def test_a_back_end_that_miscompiles_one_op_is_localised_under_observation():
    broken = failing('compile(backend="user_code:swap_silu_for_relu")', **ONE_STEP)
    assert locate(*broken).module == "model.layers.1.mlp.act_fn"
    assert list(try_compiler_stages(*broken)) == [
        "it first appears with the back end user_code:swap_silu_for_relu; "
        "it is absent with Dynamo alone and with AOTAutograd"
    ]


@pytest.mark.slow
def test_a_fault_that_watching_hides_is_found_by_running_layers_eagerly():
    location = locate(*failing('compile(backend="user_code:wrong_only_unwatched")', **ONE_STEP))
    assert (location.module, "watching hides the fault" in location.place) == ("model.layers.1", True)


@pytest.mark.slow
def test_a_fault_in_dynamo_s_own_trace_is_not_blamed_on_a_later_stage():
    broken = failing(f'inject("stale-compiled-constant")+{TRACED}', **ONE_STEP)
    assert list(try_compiler_stages(*broken)) == ["it first appears with Dynamo alone"]


@pytest.mark.long
def test_torch_s_bisector_names_the_pass():
    broken = failing(f"{patch('wrong_inductor_pass')}+compile", model="tiny:llama,layers=1", **ONE_STEP)
    stage, blamed = try_compiler_stages(*broken)
    assert stage.startswith("it first appears with Inductor")
    assert "post_grad_passes" in blamed and "post_grad_custom_post_pass" in blamed


def test_a_part_that_another_depends_on_is_kept_and_the_explanation_goes_on():
    mode = 'tp(size=2)+draft(model="tiny:llama,layers=2", tp=2)'
    rerunner, workload, _ = failing(patch("whole_class"), **ONE_STEP)
    rerunner.mode = parse_mode(mode)
    (_, _), (left, lesson) = drop_parts(rerunner, workload)
    assert left == rerunner.mode and lesson.startswith(
        "it could not run without tp(size=2): the draft model cannot"
    )


def test_a_reproduction_keeps_an_eager_reference_that_is_not_the_engine_s_default():
    case = make_case("any", "vllm", reference="eager", atol=0.1)
    check = Check("any", "vllm", "float32", Verdict.MISMATCH)
    assert "reference='eager'," in reproduction_source(case, Workload(()), check, [])


def test_check_workload_checks_every_mode_that_it_is_given_and_refuses_no_batches():
    batches = [{"requests": [{"prompt": [97], "steps": 2}]}]
    result = check_workload("tiny:llama", ["graph(sizes=[1])", patch("whole_class")], batches)
    assert [check.verdict for check in result.checks] == ["pass", "mismatch"]
    with pytest.raises(UsageError, match="batches is empty"):
        check_workload("tiny:llama", "graph", [])


def test_a_fault_in_prompt_scores_is_placed_in_the_head_and_reproduced(tmp_path):
    batches = [{"scored": True, "requests": [{"prompt": [5, 6, 7][:n], "steps": 1} for n in (1, 3)]}]
    result = check_workload("tiny:llama,layers=1", 'inject("prompt-scores-unwritten")', batches)
    code, found = explained(tmp_path, result)
    assert (code, found["module"], found["confirmed"]) == (0, "lm_head", True)
