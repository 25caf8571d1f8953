"""A mixture of experts: the oracle follows the routes, and the routes are judged apart."""

import json
from functools import partial
from pathlib import Path

import pytest

from adopted_project import GOLDEN, case, command, configure
from checking import TRACED, reasons, small_check

MODEL = "tiny:mixtral,layers=2"
HALF = {"dtype": "bfloat16", "twin": False, "modules": False}
QUICK = {"prompts": None, "steps": None, "effort": "quick"}
REROUNDED = 'inject("float32-residual")'


def patch(name):
    return f'patch("expert_patches:{name}")'


def kinds(result):
    return {finding.kind for finding in result.findings}


@pytest.mark.parametrize("mode", ["graph", TRACED, pytest.param("export", marks=pytest.mark.slow)])
def test_no_limit_is_widened_where_a_replayed_or_traced_step_shows_its_routes(mode):
    (check,) = small_check(mode, MODEL, **HALF).checks
    assert (check.verdict, check.tally.jumpy) == ("pass", 0), check.reasons
    assert check.tally.median_limit < 0.7


def test_other_rounding_takes_other_experts_and_the_oracle_follows():
    (check,) = (result := small_check(REROUNDED, MODEL, **HALF, **QUICK)).checks
    assert (check.verdict, check.tally.jumpy, check.tally.uncompared) == ("pass", 0, 0), result
    assert check.tally.rerouted and "the oracle followed" in repr(result)


@pytest.mark.parametrize("name", ["one_expert_favoured", "worst_experts_chosen"])
def test_a_choice_that_is_no_near_tie_is_a_mismatch_though_its_numbers_are_right(name):
    result = small_check(patch(name), MODEL, **HALF, **QUICK)
    assert kinds(result) == {"route", "route-drift"}, result
    assert "by the oracle's scores another expert leads" in repr(result)


def test_a_routing_bias_rounded_to_half_precision_is_found_from_the_routes_alone():
    mode = 'patch("half_patches:routing_bias_rounded")'
    assert "route-drift" in kinds(small_check(mode, "half_patches:many_experts_model", **HALF, **QUICK))


def test_experts_that_are_only_numbered_otherwise_pass():
    assert small_check(patch("experts_renumbered").replace(")", ", waive_evidence=True)"), MODEL).ok


def test_routes_that_cannot_be_read_need_the_twin():
    assert "choice of experts or keys cannot be read" in reasons(
        small_check(patch("fused_blocks"), MODEL, **HALF)
    )
    result = small_check(patch("fused_blocks"), MODEL, **HALF | {"twin": True})
    assert result.ok and result.checks[0].tally.jumpy, result


def test_a_golden_file_leaves_out_the_steps_after_a_near_tie_and_finds_any_other_route(
    tmp_path, monkeypatch, capsys
):
    def check_with(mode):
        configure(golden(modes=[mode]))
        ran = graphparity("golden", "check", "--json", "result.json")
        return ran, json.loads(Path("result.json").read_text())["checks"][-1]

    monkeypatch.chdir(tmp_path)
    graphparity = command(capsys)
    golden = partial(
        case, model=MODEL, dtype="bfloat16", modules=False, effort="quick", prompts=None, steps=None
    )
    configure(golden(modes=["graph"]))
    assert graphparity("golden", "update").code == 0
    ran, check = check_with(REROUNDED)
    assert ran.code == 0 and check["tally"]["uncompared"] and not check["tally"]["jumpy"], ran.out
    assert "could not be compared" in ran.out
    ran, check = check_with(patch("one_expert_favoured"))
    assert ran.code == 1 and "were no near tie" in ran.out

    stored = json.loads(GOLDEN.read_text())
    stored["routes"]["experts"][0] = stored["routes"]["experts"][1][:8]
    GOLDEN.write_text(json.dumps(stored))
    ran = graphparity("golden", "check")
    assert ran.code == 2 and "experts do not unpack" in ran.out
