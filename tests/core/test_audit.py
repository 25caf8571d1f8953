import json

import pytest

from checking import MEMO, PROMPTS, patch
from graphparity import UsageError
from graphparity.audit import Detection, run_audit
from graphparity.base.words import silent
from graphparity.checks.api import make_case
from graphparity.checks.greedy import run_check
from graphparity.cli.main import main
from graphparity.flow.baseline import live_baselines
from graphparity.reports.terminal import render_audit

SMALL = {"prompts": PROMPTS, "steps": 6}


def audit(names, mode="graph", model="tiny:llama", **options):
    return run_audit(make_case(model, mode, **options), names, memo=MEMO)


def test_an_audit_scores_both_rules_and_counts_no_fault_that_never_fired(tmp_path, capsys):
    names = ["attention-scale", "stride-ignored", "frozen-length", "stale-compiled-constant", "rows-alone"]
    command = ["audit", "-q", "--mode=graph", "--effort=quick", "--json", str(tmp_path / "audit.json")]
    assert main([*command, *(f"--only={name}" for name in names)]) == 0
    trials = json.loads((tmp_path / "audit.json").read_text())["trials"]
    assert {trial["change"]["name"]: (trial["measured"], trial["fixed"]) for trial in trials} == {
        "attention-scale": ("caught", "missed"),
        "stride-ignored": ("caught", "caught"),
        "frozen-length": ("not applicable", "not applicable"),
        "stale-compiled-constant": ("not applicable", "not applicable"),
        "rows-alone": ("quiet", "quiet"),
    }
    printed = capsys.readouterr().out
    assert "faults caught: 2 of 2; the fixed rule (4 prompts, 3 tokens): 1 of 2" in printed
    assert "smallest error detected in float32" in printed


def test_a_loose_tolerance_misses_and_a_tight_one_raises_a_false_alarm():
    loose = audit(["attention-scale"], atol=1, **SMALL)
    tight = audit(["split-matmul"], atol=1e-12, mode=patch("times_one"), **SMALL)
    assert (loose.trials[0].measured, loose.verdict) == (Detection.MISSED, "mismatch")
    assert (tight.trials[0].measured, tight.verdict) == (Detection.FALSE_ALARM, "mismatch")


def test_nothing_is_injected_into_a_check_that_already_fails():
    done = audit([], mode=patch("whole_class"), **SMALL)
    assert (done.trials, done.verdict) == ((), "mismatch")
    assert "Nothing was injected" in render_audit(done)


def test_an_audit_in_which_nothing_applied_is_unverified():
    assert audit(["window-off-by-one"], **SMALL).verdict == "unverified"


def test_a_misspelt_fault_is_a_usage_error():
    with pytest.raises(UsageError, match="did you mean 'stale-padding'"):
        audit(["stale-pading"])


def test_in_half_precision_the_twin_catches_logic_and_the_smallest_half_only_fault_is_reported():
    done = audit(["attention-scale", "half-attention-scale"], dtype="bfloat16", **SMALL)
    logic, half_only = done.trials
    assert (logic.measured, logic.dtype) == (Detection.CAUGHT, "float32")
    assert (half_only.measured, half_only.dtype) == (Detection.CAUGHT, "bfloat16")
    assert min(half_only.change.sizes) < half_only.size < max(half_only.change.sizes)


@pytest.mark.slow
def test_the_default_check_catches_every_fault_and_raises_no_alarm():
    done = audit([], model="tiny:mistral", seed=11)
    assert done.verdict == "pass", render_audit(done)
    assert len(done.applicable(harmless=False)) >= 28


@pytest.mark.slow
def test_a_stale_constant_in_compiled_code_is_caught():
    done = audit(["stale-compiled-constant"], mode='compile(backend="eager")', **SMALL)
    assert done.trials[0].measured is Detection.CAUGHT


def fail_fast(case):
    (baseline,) = live_baselines(case, case.modes, silent, MEMO)
    return run_check(case, case.modes[0], baseline, silent, fail_fast=True).close()


def test_a_run_that_is_never_stopped_keeps_the_doubts_that_come_at_its_end():
    case = make_case(
        "tiny:llama", 'draft(model="tiny:llama")', prompts=["The sea", "def"], batch_size=1, steps=4
    )
    check = fail_fast(case)
    assert (check.verdict, check.tally.requests) == ("unverified", 2)
    assert "had no proposal rejected" in check.reasons[0]


def test_a_run_stops_at_the_first_batch_with_a_finding():
    case = make_case("tiny:llama", 'inject("attention-scale")', batch_size=1, **SMALL)
    check = fail_fast(case)
    assert (check.verdict, check.tally.requests) == ("mismatch", 1)
    assert {finding.request for finding in check.findings} == {0}
