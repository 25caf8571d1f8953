import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from adopted_project import case, configure, patch
from graphparity.cli.progress import show_progress
from graphparity.config.project import read_project
from graphparity.gate.spread import jobs
from graphparity.gate.spread.schedule import Ended, Need, run_spread
from graphparity.gate.task import Task
from spread_probes import COMMAND_LINE, have_ended, probe, sights, wait_until


@pytest.fixture
def gpus(monkeypatch):
    """Only the count is pretended. The jobs and their variables are real."""

    def pretend(count, visible=None):
        monkeypatch.setattr(jobs, "visible_gpus", lambda: count)
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return pretend


def spread(needs, pool, at_once):
    tasks = [Task(entry) for entry in read_project().entries]
    cases = run_spread(tasks, needs, pool, at_once, lambda: show_progress(quiet=True))
    return {row.name: row.check.reasons[0] for rows in cases for row in rows}


@pytest.mark.slow
def test_jobs_give_the_serial_runs_output_reports_and_exit_code(run, everything, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    first = case(name="first", modes=["graph", patch("harmless")])
    configure(first, case(name="faulty", modes=[patch("skewed"), patch("absent")], golden=False))
    assert run("golden", "update").code == 0
    serial = everything(run, "gate")
    statuses = [row["status"] for row in serial["json"]["checks"]]
    assert (serial["code"], statuses) == (1, [*["pass"] * 5, "mismatch", "invalid"])
    assert everything(run, "gate", "--jobs", "2") == serial


def test_jobs_run_at_once_on_their_own_inherited_gpus_and_divide_the_threads(gate, board, gpus, monkeypatch):
    gpus(2, "GPU-5, GPU-3,absent")
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    configure(probe("a", "meet"), probe("b", "meet"))
    assert gate("--jobs", "2").code == 3
    assert list(sights().items()) == [("a", "GPUs GPU-5, threads 3"), ("b", "GPUs GPU-3, threads 3")]


def test_a_case_waits_until_it_can_have_all_the_gpus_that_it_needs(board, gpus):
    gpus(3)
    configure(probe("one", "meet"), probe("many"), probe("two", "meet"), probe("pinned"))
    needs = {"one": Need("cuda", 1), "many": Need("cuda", 8), "two": Need("cuda", 2)}
    needs["pinned"] = Need("cuda", 1, pinned=True)
    with jobs.Jobs(2, needs.values(), print) as pool:
        seen = {name: sight.split(", ")[0] for name, sight in spread(needs, pool, 2).items()}
    assert seen == {"one": "GPUs 0", "many": "GPUs 0,1,2", "two": "GPUs 1,2", "pinned": "GPUs 0,1,2"}
    assert list(seen) == ["one", "many", "two", "pinned"]


def test_cases_that_share_a_running_server_take_turns(run):
    class Recording:
        def __init__(self):
            self.rounds, self.started = [], []

        def start(self, task, need):
            self.started.append(task.name)
            return True

        def events(self):
            self.rounds.append(self.started)
            self.started = []
            return [Ended(name, []) for name in self.rounds[-1]]

    configure(*map(probe, "abcd"))
    needs = {name: Need(servers=frozenset(server)) for name, server in zip("abcd", "xxyz", strict=True)}
    spread(needs, pool := Recording(), 2)
    assert pool.rounds == [["a", "c"], ["b", "d"]]


def test_more_jobs_than_gpus_is_refused_with_the_number_that_fits(gate, gpus):
    gpus(2)
    configure(case(device="cuda"))
    ran = gate("--jobs", "3")
    assert (ran.code, ran.out, ran.err.count("\n"), "use --jobs 2" in ran.err) == (2, "", 1, True)


@pytest.mark.slow
def test_torch_counts_no_gpu_where_none_is_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert jobs.visible_gpus() == 0


def test_a_killed_job_costs_one_more_run_and_no_known_failure_excuses_a_lost_case(gate, board, gpus):
    gpus(0)
    known = '[op.known_failure]\nreason = "it dies"\nverdict = "unverified"\nmatch = "killed"\n'
    configure(probe("always", "kill_host"), known, probe("once", "kill_host_once"))
    assert gate("--jobs", "2").code == 3
    always, once = json.loads(Path("gate.json").read_text())["checks"]
    assert always["status"] == "unverified"
    assert "lost twice: its job was killed" in always["reasons"][0]
    assert once["reasons"][0].startswith("GPUs None")
    assert "second run" in once["remark"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_gate_leaves_no_process_behind(board, number):
    configure(*(probe(name, "linger", device=kind) for name, kind in {"a": "mps", "b": "xpu"}.items()))
    command = [sys.executable, "-c", COMMAND_LINE, "gate", "--jobs", "2"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with psutil.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(list(board.iterdir())) == 2)
            family = process.children(recursive=True)
        finally:
            process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert len(family) >= 4
    wait_until(lambda: have_ended(family))


@pytest.mark.parametrize("count", ["0", "-1", "two", "1.5"])
def test_a_wrong_number_of_jobs_is_refused(gate, count):
    configure(case())
    ran = gate("--jobs", count)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
