"""What release 8c77480 wrote, and a program written against it, still work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphparity.cli.main import main
from release.test_first_release import fields, read

PROJECT = Path(__file__).with_name("second")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "project"))


def test_its_program_still_runs():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "second_program.py"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": "."}, capture_output=True, text=True)
    assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout


def test_its_gate_gives_the_same_rows_and_fields_and_its_golden_files_stay(capsys):
    assert main(["gate", "-q", "--json", "today.json", "--compare", "gate.json"]) == 0
    today, released = read("today.json"), read("gate.json")
    for name in ("name", "mode", "status"):
        assert [row[name] for row in today["checks"]] == [row[name] for row in released["checks"]]
    assert fields(released) <= fields(today)
    assert main(["golden", "update", "-q", "--upgrade", "experts", "square"]) == 0
    assert all(path.read_bytes() == (PROJECT / path).read_bytes() for path in Path("golden").glob("*.json"))


def test_its_golden_file_of_a_weight_update_opens():
    assert main(["golden", "check", "-q", "--config", "updated/graphparity.toml"]) == 0


def test_its_traces_still_compare_and_guide():
    assert main(["compare", "reference.json", "candidate.json"]) == 0
    record = ["record", "tiny:mixtral,layers=1", "--dtype=bf16", "--top-k=5", "--guide=reference.json", "-q"]
    for mode, code in (("graph", 0), ('patch("second_code:scale_norm")', 1)):
        assert main([*record, "--mode", mode, "-o", "today.json"]) == 0
        assert main(["compare", "reference.json", "today.json"]) == code
        assert fields(read("candidate.json")) - fields(read("today.json")) <= {
            ".features.graph",
            ".requests.steps.padded_to",
        }


def test_its_result_can_still_be_explained():
    assert main(["explain", "result.json", "-q", "--json", "explained.json"]) == 0
    assert read("explained.json")["module"] == "model.norm"
