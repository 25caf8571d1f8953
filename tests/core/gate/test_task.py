import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from adopted_project import case, configure, patch
from graphparity.checks.greedy import run_check
from graphparity.gate import task
from graphparity.store.results import read_result

KNOWN = '[[case.known_failure]]\nreason = "a wrong scale"\n'


def statuses():
    return [check["status"] for check in json.loads(Path("gate.json").read_text())["checks"]]


def test_a_crash_or_a_wrong_name_costs_no_other_check_its_result_in_any_report(gate):
    configure(case(modes=[patch("crashing"), patch("absent"), patch("skewed"), "graph"]))
    ran = gate("--junit", "out/gate.xml", "--markdown", "out/gate.md")
    assert (ran.code, statuses()) == (1, ["unverified", "invalid", "mismatch", "pass"])
    assert read_result("gate.json").verdict == "mismatch"
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert "SIGSEGV" in Path("out/gate.md").read_text()
    assert "rerun: graphparity check adoption_faults:model" in ran.out


def test_an_exception_in_the_gates_own_process_stays_in_its_row(gate, monkeypatch):
    monkeypatch.setattr(task, "run_case", lambda *arguments, **options: 1 / 0)
    configure(case(modes=["graph", "compile"]))
    assert (gate().code, statuses()) == (3, ["unverified", "unverified"])


def test_a_known_failure_passes_until_it_is_mended_and_the_change_is_shown(gate):
    configure(case(modes=[patch("skewed")]), KNOWN)
    ran = gate()
    assert (ran.code, statuses()) == (0, ["known failure"])
    assert "a wrong scale" in ran.out
    assert json.loads(Path("gate.json").read_text())["verdict"] == "pass"
    configure(case(), KNOWN)
    ran = gate("--compare", "gate.json")
    assert (ran.code, statuses()) == (1, ["unexpected pass"])
    assert "no longer run; it was known failure" in ran.out


def test_a_known_failure_that_fails_in_another_way_fails_the_gate(gate):
    configure(case(modes=[patch("poisoned"), patch("crashing")]), KNOWN)
    ran = gate()
    assert (ran.code, statuses()) == (1, ["different failure"] * 2)
    assert "a kind that is not listed: non-finite" in ran.out
    assert "it is listed as mismatch, and is unverified" in ran.out


def test_a_known_failure_may_show_in_the_twin_alone(gate):
    configure(case(modes=[patch("faint")], dtype="bfloat16"), KNOWN)
    assert (gate().code, statuses()) == (0, ["pass", "known failure"])


@pytest.mark.parametrize("config", ["", case() + 'exclude = [{ dtype = "float32" }]'])
def test_a_gate_that_ran_nothing_fails(gate, config):
    configure(config)
    ran = gate("--junit", "gate.xml")
    assert (ran.code, statuses()) == (3, [])
    assert "nothing was compared" in ran.out
    assert ElementTree.parse("gate.xml").getroot().get("errors") == "1"


def test_a_lacking_package_fails_unless_skipped_and_skipping_everything_fails(gate):
    Path("needs_more.py").write_text("import a_package_that_nobody_has")
    configure(case(name="lacking", modes=['patch("needs_more:patch")']), case())
    assert (gate("lacking").code, statuses()) == (3, ["unverified"])
    assert (gate("--skip-unavailable").code, statuses()) == (0, ["skipped", "pass"])
    assert (gate("--skip-unavailable", "lacking").code, statuses()) == (3, ["skipped"])


def test_a_broken_import_in_the_project_s_own_package_is_never_skipped(gate):
    Path("mine").mkdir()
    Path("mine/fast.py").write_text("from mine.renamed import kernel")
    configure(case(modes=['patch("mine.fast:patch")', "graph"]))
    ran = gate("--skip-unavailable")
    assert (ran.code, statuses()) == (3, ["unverified", "pass"])
    assert "mine/fast.py, line 1" in ran.out


def test_a_pass_whose_twin_did_not_fit_in_memory_says_so_in_every_report(run, everything, monkeypatch):
    monkeypatch.setattr("graphparity.flow.twin._TWIN_BYTES_PER_WEIGHT", 2**60)
    configure(case(modes=["graph"], dtype="bfloat16"))
    reports = everything(run, "gate")
    assert reports.pop("code") == 0
    assert all("twin did not fit in the free memory" in str(report) for report in reports.values())


def test_a_project_that_names_a_golden_folder_fails_without_its_files(gate):
    configure('golden_dir = "golden"', case(), case(name="live-only", golden=False))
    assert (gate().code, statuses()) == (3, ["pass", "missing", "pass"])


def test_golden_answers_in_the_config_are_checked(gate):
    configure(case(golden_answers=["never", "this"]))
    assert gate().code == 1
    assert {finding.kind for finding in read_result("gate.json").findings} == {"golden-answer"}


@pytest.mark.slow
def test_a_cases_environment_reaches_its_workers_alone(gate):
    configure(case(name="scalar") + 'env = { ATEN_CPU_CAPABILITY = "default", OMP_NUM_THREADS = 2 }', case())
    assert gate().code == 0
    changed, plain = (check.provenance for check in read_result("gate.json").checks)
    assert changed["hardware"] == "DEFAULT"
    assert plain["hardware"] != "DEFAULT" or plain["threads"] != changed["threads"]


def test_the_step_summary_is_added_to_and_stays_under_its_limit(gate, monkeypatch):
    summary = Path("summary.md")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    monkeypatch.setattr(task, "run_case", lambda *arguments, **options: 1 / 0)
    configure(case(modes=[f"graph(sizes=[{size}])" for size in range(1, 30)]))
    summary.write_text(mine := "x" * (2**20 - 1000))
    gate()
    assert summary.read_text().startswith(f"{mine}\n## graphparity")
    assert summary.stat().st_size <= 2**20


@pytest.mark.parametrize("flags", [("--compare", "absent.json"), ("--junit", "."), ("smal",)])
def test_a_wrong_argument_stops_the_gate_before_it_runs(gate, flags):
    configure(case())
    ran = gate(*flags)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)


def test_an_exception_in_one_check_is_shown_in_its_row_and_nothing_runs_twice(gate, monkeypatch):
    judged = []

    def judge_or_raise(case, mode, *rest, **options):
        judged.append(str(mode))
        return 1 / 0 if judged == ["graph"] else run_check(case, mode, *rest, **options)

    monkeypatch.setattr("graphparity.checks.cases.run_check", judge_or_raise)
    configure(case(modes=["graph", patch("harmless")]))
    ran = gate()
    assert (ran.code, statuses(), judged) == (3, ["unverified", "pass"], ["graph", patch("harmless")])
    assert "ZeroDivisionError" in ran.out and "in judge_or_raise" in ran.out


def test_a_known_failure_and_an_earlier_result_match_either_spelling_of_a_mode(gate):
    spelt_out = f"{patch('skewed')}+graph(sizes=[1,2,4,8])"
    configure(case(modes=[f"{patch('skewed')}+graph"]), KNOWN + f"mode = {json.dumps(spelt_out)}")
    assert (gate().code, statuses()) == (0, ["known failure"])
    Path("old.json").write_text(Path("gate.json").read_text().replace("+graph", "+graph(sizes=[1,2,4,8])"))
    assert "nothing changed" in gate("--compare", "old.json").out


def test_a_known_mismatch_that_grows_is_another_failure(gate, run):
    def gate_with(scale, *flags, known=KNOWN):
        Path("scale").write_text(str(scale))
        configure(case(modes=['patch("own_scale:f")']), known)
        return gate(*flags)

    hook = "m.model.norm.register_forward_hook(lambda m, a, o, x=float(open('scale').read()): o * x)"
    Path("own_scale.py").write_text(f"def f(m): {hook}")
    assert gate_with(1.001).code == 0
    Path("gate.json").rename("before.json")
    grown, retried = (gate_with(1.02, "--compare", name) for name in ("before.json", "gate.json"))
    assert (grown.code, retried.code, "its error grew" in grown.out) == (1, 1, True)
    flipped = gate_with(-1)
    assert (flipped.code, "give it max_error = " in flipped.out) == (1, True)
    assert gate_with(-1, known=f"{KNOWN}max_error = 1000").code == 0
