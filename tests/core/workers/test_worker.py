import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from checking import patch, reasons, small_check
from graphparity.base.dotted import Named
from graphparity.workers import worker
from graphparity.workers.worker import Worker


@pytest.mark.parametrize(
    ("name", "cause", "last_words"),
    [
        ("segfault", "crashed with SIGSEGV", "about to read address zero"),
        ("killed", "running out of memory", "allocating"),
        ("exits", "exited early with code 0", ""),
        ("raises", "RuntimeError: kernel launch failed", "user_code.py"),
    ],
)
def test_a_dead_worker_is_unverified_and_costs_no_other_check(name, cause, last_words):
    result = small_check([patch(name), "graph"])
    assert cause in reasons(result)
    assert last_words in result.checks[0].output
    assert result.checks[1].ok


def test_a_hung_worker_times_out():
    result = small_check(patch("hangs"), timeout=8)
    assert "timed out" in reasons(result)
    assert "waiting for a lock" in result.checks[0].output


@pytest.mark.parametrize("sent", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_no_process_outlives_the_command(sent, tmp_path):
    (tmp_path / "user_code.py").symlink_to(Path(__file__).parents[2] / "user_code.py")
    command = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "graphparity",
            "check",
            "-q",
            "--effort=quick",
            "--mode",
            patch("hangs_with_a_child"),
        ],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (tmp_path / "started").exists():
        assert command.poll() is None, command.stderr.read()
        time.sleep(0.1)
    family = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(sent)
    errors = command.communicate()[1]
    deadline = time.monotonic() + 60
    while any(map(is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(family) >= 4
    assert not any(map(is_running, family))
    assert "Traceback" not in errors


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_device_that_a_fork_cannot_use_gets_workers_that_import_torch_themselves(monkeypatch):
    def has_torch(device):
        with Worker("a side", timeout=60, device=device, env={"CUDA_VISIBLE_DEVICES": ""}) as started:
            return started.call(Named("sys:modules.__contains__"), "torch")

    monkeypatch.setattr(worker, "_forks_reach", {})
    monkeypatch.setattr(
        worker, "_forked_environment", lambda device, own=worker._forked_environment: own("cpu")
    )
    assert has_torch("cpu:0")
    assert not has_torch("meta")  # which cannot compute, in a fork or out of one


def variable_and_server(name):
    return os.environ.get(name), psutil.Process().parent().ppid()


def test_only_a_variable_that_is_read_on_import_needs_another_fork_server():
    def seen(name, value):
        with Worker("it", timeout=60, env={name: value}) as worker:
            return worker.call(variable_and_server, name)

    (first, server), second, unset = (seen("A_PLAIN_SETTING", value) for value in ("1", "2", None))
    assert (first, second, unset) == ("1", ("2", server), (None, server))
    value, other = seen("TRANSFORMERS_VERBOSITY", "critical")
    assert value == "critical" and other != server
