import subprocess
import sys
import time

import pytest

from graphparity.errors import CouldNotRun
from graphparity.workers.serve import heartbeat_while_reading
from graphparity.workers.sharing import own_turn
from graphparity.workers.worker import Worker

IS_FREE = """
import fcntl, pathlib, sys
fcntl.flock(next(pathlib.Path(sys.argv[1]).glob("*cuda0.lock")).open(), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


def test_one_pytest_worker_at_a_time_holds_an_accelerator(tmp_path, monkeypatch):
    def is_free():
        return not subprocess.run([sys.executable, "-c", IS_FREE, tmp_path], capture_output=True).returncode

    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", "abc")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with own_turn("cuda"):
        with own_turn("cuda:0"):
            assert not is_free()
        assert not is_free()
    assert is_free()


def load(megabytes):
    kept = []
    with heartbeat_while_reading():
        for _ in range(30):
            kept.append(b"x" * (megabytes * 2**20))
            time.sleep(0.1)
    return len(kept)


def test_a_long_load_outlasts_the_timeout_only_while_data_comes_in():
    with Worker("the loader", timeout=2, preload=False) as worker:
        assert worker.call(load, 4) == 30
        with pytest.raises(CouldNotRun, match="timed out"):
            worker.call(load, 0)
