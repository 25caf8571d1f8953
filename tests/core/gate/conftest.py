import json
import re
from pathlib import Path

import pytest

from adopted_project import command


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command line, in an empty project."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return command(capsys)


@pytest.fixture
def gate(run):
    return lambda *flags: run("gate", "--json", "gate.json", *flags)


@pytest.fixture
def board(run, tmp_path):
    """Where the probes leave word."""
    (folder := tmp_path / "board").mkdir()
    Path("board").write_text(str(folder))
    return folder


@pytest.fixture
def everything():
    """Runs a command for its exit code, its output and all four reports, less the time that checks took."""

    def collect(run, *words):
        files = {kind: Path(f"../report.{kind}") for kind in ("json", "html", "junit", "markdown")}
        ran = run(*words, *(f"--{kind}={path}" for kind, path in files.items()))
        texts = {
            kind: re.sub(r'(time="|"seconds": )[\d.]+', r"\g<1>0", path.read_text())
            for kind, path in files.items()
        }
        for path in files.values():
            path.unlink()
        return {"code": ran.code, "out": ran.out, **texts, "json": json.loads(texts["json"])}

    return collect
