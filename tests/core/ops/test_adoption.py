"""Op checks in the gate, in golden files and in pytest's summary."""

import json
from pathlib import Path

import pytest

import graphparity_modes.ops.golden  # noqa: F401 - pytester forgets the modules that a run imports
import op_project
from adopted_project import command, configure
from graphparity.golden.actions import check_golden, update_golden
from graphparity.golden.target import GoldenState
from graphparity.ops.api import OpCase
from graphparity.ops.golden import OpTarget
from graphparity.store.results import read_result

GOLDEN = Path("golden/softmax.json")


def op(name="softmax", candidate="op_project:right", **keys):
    table = {"reference": "op_project:softmax_into", "inputs": "op_project:make_inputs", "device": "cpu"}
    table |= {"name": name, "candidate": candidate, **keys}
    return "[[op]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items() if v is not None)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return command(capsys)


def target(candidate=op_project.right):
    case = OpCase.build(op_project.softmax_into, candidate, op_project.make_inputs(), None)
    return OpTarget("softmax", GOLDEN, "check it", "update it", case)


def test_the_gate_runs_each_op_in_its_own_process_and_every_report_shows_it(run):
    known = '[op.known_failure]\nreason = "counts are lost"\n'
    configure(
        op("crashes", "op_project:crashing"),
        op("absent", "op_project:absent"),
        op("wrong", "op_project:wrong"),
        op("known", "op_project:wrong") + known,
        op("right"),
        op("captured", "graph"),
    )
    ran = run("gate", "--json", "gate.json", "--junit", "gate.xml", "--markdown", "gate.md")
    statuses = [check["status"] for check in json.loads(Path("gate.json").read_text())["checks"]]
    assert (ran.code, statuses) == (1, ["unverified", "invalid", "mismatch", "known failure", "pass", "pass"])
    assert read_result("gate.json").findings[0].tensor == "counts"
    for report in (ran.out, Path("gate.xml").read_text(), Path("gate.md").read_text()):
        assert "counts: input left wrong" in report and "SIGABRT" in report


def test_a_table_takes_the_options_for_gradients_and_random_ops(run):
    configure(op("untrained", "op_project:untrained", gradients=True), op("drawn", random=True, calls=256))
    ran = run("gate")
    assert ran.code == 1
    assert "gradients=True demands one" in ran.out and "neither side's result varied" in ran.out


@pytest.mark.slow
def test_the_golden_commands_and_the_gate_catch_both_sides_drifting_together(run):
    configure(op(golden=True))
    assert "MISSING" in run("golden", "check").out
    assert run("golden", "update").code == 0
    assert run("gate").code == 0
    configure(op(golden=True) + 'env = { DRIFT = "1.001" }\n')
    ran = run("gate")
    assert ran.code == 1
    assert "PASS  softmax" in ran.out and "the reference itself has moved" in ran.out


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"inputs": None}, "line 1: this op has no inputs"),
        ({"reference": "softmax"}, "line 2: reference is written as package.module:name"),
        ({"candidate": "compiel"}, "line 6: unknown mode 'compiel'"),
        ({"on_hots": "x"}, "line 7: unknown key 'on_hots'; did you mean 'on_host'"),
        ({"atol": -1}, "line 7: atol must be a finite number"),
    ],
)
def test_a_mistake_in_an_op_table_is_laid_at_its_line(run, keys, words):
    configure(op(**keys))
    ran = run("gate")
    assert (ran.code, words in ran.err) == (2, True), ran.err


def test_each_outcome_of_an_op_s_golden_file(run, monkeypatch):
    assert update_golden(target(op_project.wrong)).outcome is GoldenState.REFUSED
    assert update_golden(target(), dry_run=True).outcome is GoldenState.CREATED
    assert check_golden(target()).outcome is GoldenState.MISSING
    assert update_golden(target()).outcome is GoldenState.CREATED
    written = GOLDEN.read_bytes()
    assert check_golden(target()).outcome is GoldenState.MATCHES
    assert check_golden(target(op_project.wrong)).outcome is GoldenState.REGRESSED
    assert (update_golden(target()).outcome, GOLDEN.read_bytes()) == (GoldenState.UNCHANGED, written)
    monkeypatch.setenv("WIDTH", "8")
    assert "were (x = float32[9, 3]" in str(stale := check_golden(target()))
    assert (stale.outcome, update_golden(target()).outcome) == (GoldenState.STALE, GoldenState.UPDATED)


@pytest.mark.parametrize(
    ("edit", "outcome"),
    [
        (lambda data: data["values"]["counts"]["data"].__setitem__(0, 2**60 + 9), GoldenState.INVALID),
        (lambda data: data["values"]["output[0]"]["data"].__setitem__(0, 0.999), GoldenState.INVALID),
        (lambda data: data["aliases"].clear(), GoldenState.REGRESSED),
        (lambda data: data["values"]["x"]["data"].pop(), GoldenState.INVALID),
        (lambda data: data["values"].clear(), GoldenState.INVALID),
        (lambda data: data["storages"].update({"0": "AAAA"}), GoldenState.INVALID),
        (lambda data: data.update(schema=99), GoldenState.INVALID),
    ],
)
def test_an_edited_golden_file_never_matches(run, edit, outcome):
    update_golden(target())
    data = json.loads(GOLDEN.read_text())
    edit(data)
    GOLDEN.write_text(json.dumps(data))
    assert check_golden(target()).outcome is outcome


def test_a_file_from_before_its_values_had_a_checksum_says_so_and_still_shows_an_edit(run):
    update_golden(target())
    assert "checksum" not in str(check_golden(target()))
    data = json.loads(GOLDEN.read_text())
    del data["data_checksum"]
    GOLDEN.write_text(json.dumps(data))
    report = check_golden(target())
    assert (report.outcome, "no checksum covers" in str(report)) == (GoldenState.MATCHES, True)
    for name, value in (("counts", 2**60 + 9), ("output[0]", 0.999)):
        edited = json.loads(json.dumps(data))
        edited["values"][name]["data"][0] = value
        GOLDEN.write_text(json.dumps(edited))
        assert check_golden(target()).outcome is GoldenState.REGRESSED


def test_an_op_s_regression_begins_with_what_changed_in_the_provenance(run):
    update_golden(target())
    data = json.loads(GOLDEN.read_text())
    data["provenance"]["torch"] = "1.0"
    GOLDEN.write_text(json.dumps(data))
    first = str(check_golden(target(op_project.wrong))).splitlines()[1]
    assert first.startswith('  likely cause: since the file was written: torch was "1.0"')


def test_the_fixture_puts_op_checks_and_their_goldens_in_the_summary(pytester):
    pytester.makeini("[pytest]")
    pytester.makepyfile("""
        from op_project import make_inputs, right, softmax_into, wrong

        def test_right(parity):
            parity.check_op(softmax_into, right, make_inputs())

        def test_wrong(parity):
            parity.check_op(softmax_into, wrong, make_inputs())

        def test_elsewhere(parity):
            parity.check_op(softmax_into, right, make_inputs(), device="cuda:99")

        def test_golden(parity):
            parity.golden_op(softmax_into, right, make_inputs())
    """)
    first = pytester.runpytest("--parity-update", "--parity-json=ops.json")
    first.assert_outcomes(passed=2, failed=1, skipped=1)
    first.stdout.fnmatch_lines(["PASS  softmax_into  right  float32  in *", "MISMATCH  softmax_into  wrong*"])
    assert read_result(pytester.path / "ops.json").verdict == "mismatch"
    pytester.runpytest("-k", "golden").stdout.fnmatch_lines(["PASS*right*(golden: matches)*"])
