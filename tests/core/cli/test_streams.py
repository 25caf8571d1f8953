import os
import subprocess
import sys
from pathlib import Path

import pytest

from adopted_project import case, configure, patch
from graphparity.store.results import read_result
from stored_samples import SAMPLES


@pytest.fixture
def unread(tmp_path, monkeypatch):
    """Runs a command whose output and errors go to a pipe with no reader, or as the shell redirects them."""
    monkeypatch.chdir(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)

    def run(*words, redirect=""):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        shell = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, "-m", "graphparity", *words]
        return subprocess.run(shell, stdout=writer, stderr=writer, env=env, check=False).returncode

    yield run
    os.close(writer)


@pytest.mark.parametrize("redirect", ["", "<&- >&- 2>&-"])
def test_a_gate_that_nobody_reads_runs_every_case_and_writes_its_reports(unread, redirect):
    configure(case(), case(name="last", modes=[patch("skewed")]))
    assert unread("gate", "--json", "r.json", "--junit", "r.xml", redirect=redirect) == 1
    assert [check.verdict for check in read_result("r.json").checks] == ["pass", "mismatch"]
    assert 'failures="1"' in Path("r.xml").read_text()


@pytest.mark.parametrize("redirect", ["", ">&-", "2>&-", ">/dev/full 2>&1"])
def test_any_command_keeps_its_exit_code(unread, redirect):
    compare = ["compare", SAMPLES / "reference.json", SAMPLES / "candidate.json"]
    assert (unread(*compare, "--json", "r.json", redirect=redirect), read_result("r.json").ok) == (0, True)
    assert [unread(word, redirect=redirect) for word in ("modes", "--help", "bogus")] == [0, 0, 2]
