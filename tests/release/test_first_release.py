"""What release e2926fc wrote, and a program written against it, still work."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphparity.cli.main import main

PROJECT = Path(__file__).with_name("project")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "project"))


def read(name):
    return json.loads(Path(name).read_text())


def fields(data, prefix=""):
    """The path of every key, less those that are data themselves."""
    if isinstance(data, list):
        return {path for item in data for path in fields(item, prefix)}
    if not isinstance(data, dict) or prefix.endswith((".texts", ".evidence")):
        return set()
    return {
        path for key, item in data.items() for path in (f"{prefix}.{key}", *fields(item, f"{prefix}.{key}"))
    }


def test_its_program_still_runs():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "released_program.py"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": "."}, capture_output=True, text=True)
    assert done.returncode == 0 and "7 passed" in done.stdout, done.stdout


def test_its_gate_gives_the_same_rows_and_all_the_same_fields(capsys):
    assert main(["gate", "-q", "--json", "today.json", "--compare", "gate.json"]) == 0
    changes = capsys.readouterr().out.partition("Against the earlier result")[2]
    assert "new," not in changes and "no longer run" not in changes
    today, released = read("today.json"), read("gate.json")
    assert [row["status"] for row in today["checks"]] == [row["status"] for row in released["checks"]]
    assert fields(released) <= fields(today)


def test_an_update_leaves_its_golden_files_alone():
    assert main(["golden", "update", "-q"]) == 0
    for path in Path("golden").glob("*.json"):
        assert path.read_bytes() == (PROJECT / path).read_bytes()


def test_its_shards_still_merge():
    assert main(["merge", "shard-2.json", "shard-1.json", "--json", "merged.json"]) == 0
    assert len(read("merged.json")["checks"]) == len(read("gate.json")["checks"])


def test_its_traces_still_compare_and_guide():
    assert main(["compare", "reference.json", "candidate.json"]) == 0
    record = ["record", "tiny:llama,layers=1", "--top-k", "5", "--guide", "reference.json", "-q"]
    for mode, code in (("graph", 0), ('patch("released_code:scale_norm")', 1)):
        assert main([*record, "--mode", mode, "-o", "today.json"]) == 0
        assert main(["compare", "reference.json", "today.json"]) == code
        assert fields(read("candidate.json")) - fields(read("today.json")) <= {
            ".features.graph(sizes=[1,2,4,8])",
            ".requests.steps.padded_to",
        }


def test_its_result_can_still_be_explained():
    assert main(["explain", "result.json", "-q", "--json", "explained.json"]) == 0
    assert read("explained.json")["module"] == "model.norm"
