"""A run that does not finish leaves no earlier pass behind."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from adopted_project import case, command, configure
from graphparity.audit import Audit
from graphparity.gate.rows import GateRow, Status
from graphparity.gate.task import Task
from graphparity.results.check import Check, Verdict
from graphparity.results.result import Result, write_json
from graphparity.store.results import read_result

PASSED = Check("m", "compile", "float32", Verdict.PASS)
REPORTS = ["--json", "r.json", "--junit=r.xml", "--markdown", "r.md", "--html", "r.html"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command line, in a project whose gate has just passed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setattr(Task, "run", lambda task, *rest: [GateRow(task.name, PASSED, Status.PASS)])
    configure(case())
    assert command(capsys)("gate", *REPORTS).code == 0
    return command(capsys)


def left():
    verdicts = json.loads(Path("r.json").read_text())["verdict"], read_result("r.json").verdict
    return (sorted(path.name for path in Path().glob("r.*")), *verdicts)


def test_a_killed_gate_leaves_no_pass(run):
    Path("stuck.py").write_text("import time\nopen('up', 'w').close()\ntime.sleep(600)")
    configure(case(modes=['patch("stuck:patch")']))
    with subprocess.Popen([sys.executable, "-m", "graphparity", "gate", "-q", *REPORTS]) as gate:
        while gate.poll() is None and not Path("up").exists():
            time.sleep(0.1)
        gate.kill()
    assert (gate.returncode, *left()) == (-9, ["r.json"], "unverified", "unverified")


@pytest.mark.parametrize(
    "words",
    [
        ["gate", "--bogus"],
        ["gate", "--jobs", "0"],
        ["gate", "--config", "absent.toml"],
        ["gaet"],
        ["check", "--steps"],
        ["golden", "check", "absent"],
        ["merge", "absent.json"],
        ["merge", "r.json"],  # as `merge *.json` does
    ],
)
def test_a_refused_command_leaves_no_pass(run, words):
    assert (run(*words, *REPORTS).code, *left()) == (2, ["r.json"], "unverified", "unverified")


def test_an_unfinished_result_can_still_be_compared_with_and_is_then_replaced(run):
    run("gate", "--bogus", *REPORTS)
    assert "nothing changed" in run("gate", "--compare", "r.json", *REPORTS).out
    assert left() == (["r.html", "r.json", "r.md", "r.xml"], "pass", "pass")


def test_asking_for_help_retires_nothing(run):
    with pytest.raises(SystemExit):
        run("gate", *REPORTS, "--help")
    assert left() == (["r.html", "r.json", "r.md", "r.xml"], "pass", "pass")


@pytest.mark.parametrize("result", [Result((PASSED,)), Audit((PASSED,))], ids=["check", "audit"])
def test_the_result_of_any_command_is_retired_through_a_link(run, result):
    write_json("old.json", result)
    Path("link.json").symlink_to("old.json")
    run("check", "--json", "link.json", "--bogus")
    assert "has not finished" in json.loads(Path("old.json").read_text())["unfinished"]


def test_a_user_s_own_files_are_left_alone(run):
    mine = {
        "r.json": '{"schema": 1, "verdict": "pass", "judge": "mine"}',
        "r.xml": '<?xml version="1.0"?>\n<testsuites tests="1">\n<testsuite name="pytest" tests="1"/>',
        "r.md": "## graphparity\n\n**Our notes on it**\n",
        "r.html": '<!doctype html>\n<html lang="en">\n<head>\n<title>graphparity</title>',
    }
    for name, text in mine.items():
        Path(name).write_text(text)
    assert run("gate", "--bogus", *REPORTS).code == 2
    assert {name: Path(name).read_text() for name in mine} == mine


@pytest.mark.parametrize("end", ["import os; os._exit(9)", "raise KeyboardInterrupt"])
def test_a_pytest_run_that_is_cut_short_leaves_no_pass(run, end):
    Path("test_it.py").write_text(
        "from graphparity.store.results import read_result\n"
        "def test_first(parity): parity.record(read_result('old.json'))\n"
        f"def test_second(): {end}"
    )
    write_json("old.json", Result((PASSED,)))
    words = [sys.executable, "-m", "pytest", "-q", "test_it.py", "--parity-json=r.json"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.stdout[0], *left()[1:]) == (".", "unverified", "unverified")
