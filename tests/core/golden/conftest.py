from contextlib import chdir

import pytest

from adopted_project import GOLDEN, case, command, configure
from graphparity.cli.main import main


@pytest.fixture(scope="session")
def blessed_bytes(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("blessed")):
        configure(case())
        assert main(["golden", "update", "-q"]) == 0
        return GOLDEN.read_bytes()


@pytest.fixture
def graphparity(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    configure(case())
    return command(capsys)


@pytest.fixture
def blessed(blessed_bytes, graphparity, capsys):
    """The project has its golden file, and these are its bytes."""
    GOLDEN.parent.mkdir()
    GOLDEN.write_bytes(blessed_bytes)
    capsys.readouterr()
    return blessed_bytes
