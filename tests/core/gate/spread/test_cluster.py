import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from adopted_project import Ran, case, configure, patch
from loopback_cluster import ADDRESS, LoopbackCluster, can_isolate
from spread_probes import COMMAND_LINE, have_ended, probe, sights, wait_until

ROOT = Path(__file__).parents[4]
SET = "from graphparity.gate.spread import cluster; cluster."


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    if not can_isolate():
        pytest.skip("this system gives no network namespace, so Ray could not be kept to loopback")
    # pytest's own folders are too deep for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        cluster = LoopbackCluster(home)
        with cluster.node(gpus=2):
            yield cluster


@pytest.fixture
def launch(cluster, board):
    """One of the project's modules is beside its config, and one in a folder on the gate's own path."""
    Path("src").mkdir()
    shutil.copy(ROOT / "tests/adoption_faults.py", ".")
    shutil.copy(ROOT / "tests/spread_probes.py", "src")
    path = os.pathsep.join(map(str, (Path("src").resolve(), ROOT / "harness", ROOT / "compile_modes")))

    @contextmanager
    def started(*flags, address=ADDRESS, first=""):
        words = ["-c", first + COMMAND_LINE, "gate", "--ray", address, "--json", "gate.json", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = cluster.env | {"PYTHONPATH": path}
        with psutil.Popen(cluster.inside(sys.executable, *words), env=env, **pipes) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.kill()

    return started


@pytest.fixture
def on_ray(launch):
    def run(*flags, **options):
        with launch(*flags, **options) as process:
            return finish(process)

    return run


def finish(process):
    out, err = process.communicate(timeout=600)
    assert "Traceback" not in err
    return Ran(process.returncode, out, err)


def lingering(board, name):
    wait_until(lambda: (board / name).exists() and (board / name).read_text())
    return psutil.Process(int((board / name).read_text()))


@pytest.mark.slow
def test_a_worker_killed_mid_run_still_gives_the_serial_verdicts(run, gate, on_ray, board):
    modes = [patch("harmless"), 'patch("spread_probes:skew_or_kill")']
    configure(case(name="faulty", modes=modes, golden=False), case(name="kept"))
    Path(".gitignore").write_text(
        "golden/\n"
    )  # so Ray leaves the folder out, and the gate must send the file
    assert run("golden", "update").code == 0
    serial = gate()
    (board / "armed").touch()
    ran = on_ray("--jobs", "1")
    rows = json.loads(Path("gate.json").read_text())["checks"]
    assert (ran.code, [row["status"] for row in rows]) == (1, ["pass", "mismatch", "pass", "pass", "pass"])
    assert "its Ray worker failed with WorkerCrashedError" in rows[1]["remark"]
    assert [line for line in ran.out.split("\n") if "second run" not in line] == serial.out.split("\n")


@pytest.mark.slow
def test_each_case_is_given_the_gpus_that_it_needs_and_no_others(on_ray):
    # Such a case's worker would import torch. This ends it at once, and leaves word of its GPUs.
    Path("early").mkdir()
    tell = f"print(os.environ['CUDA_VISIBLE_DEVICES'], file=open('{Path.cwd()}/seen', 'a'), flush=True)"
    Path("early/sitecustomize.py").write_text(f"import os\n{tell}\nos._exit(1)")
    wide = case(name="wide", device="cuda", modes=["tp(size=4)"]) + 'env = { PYTHONPATH = "early" }'
    configure(wide, probe("a", "meet"), probe("b", "meet", device=None), probe("other", device="hpu"))
    ran = on_ray(address="auto")
    seen = sights()
    assert (ran.code, list(seen)) == (3, ["wide", "a", "b", "other"])
    assert {seen["a"], seen["b"]} == {"GPUs 0, threads 1", "GPUs 1, threads 1"}
    assert seen["other"] == "GPUs , threads 1"
    assert set(Path("seen").read_text().split()) <= {"0,1", "1,0"}
    assert "wide needs 4 GPU, and no node has more than 2" in ran.err


@pytest.mark.long
def test_a_frozen_worker_is_given_up_and_a_case_that_is_lost_twice_is_unverified(on_ray, board):
    configure(probe("frozen", "freeze_host_once"), probe("deadly", "kill_host"))
    try:
        ran = on_ray(first=f"{SET}SILENCE_SECONDS = 8")
    finally:
        with suppress(ProcessLookupError):
            os.kill(int((board / "struck").read_text()), signal.SIGKILL)
    assert "its Ray worker was silent for 8 s" in ran.out
    assert sights()["frozen"].startswith("GPUs")
    assert (ran.code, "lost twice" in sights()["deadly"]) == (3, True)


@pytest.mark.long
def test_a_full_cluster_is_no_hang_and_ctrl_c_stops_the_work_on_its_nodes(launch, on_ray, board):
    configure(probe("holder", "linger", device="cuda:0"), probe("queued", timeout=2))
    with launch("holder") as holder:
        worker = lingering(board, "holder")
        assert on_ray("queued", first=f"{SET}LEAST_WAIT_SECONDS = 0").code == 3
        assert "the cluster had no 1 GPU and 1 CPU free for 2 s" in sights()["queued"]
        family = [worker, *holder.children(recursive=True)]
        holder.send_signal(signal.SIGINT)
        assert finish(holder).code == 130
    wait_until(lambda: have_ended(family))


@pytest.mark.long
def test_losing_the_only_node_that_fits_is_unverified_and_never_a_skip(cluster, launch, board):
    configure(probe("wide", "linger", device="cuda:0"))
    with cluster.node(gpus=4) as node, launch("--skip-unavailable") as process:
        lingering(board, "wide")
        next(child for child in node.children() if child.name() == "raylet").terminate()
        ran = finish(process)
    assert (ran.code, ran.out.split()[0]) == (3, "UNVERIFIED")
    assert "no live node has 4 GPU" in sights()["wide"]


@pytest.mark.long
def test_losing_the_driver_leaves_every_unfinished_case_unverified(launch, board):
    configure(probe("done"), probe("running", "linger"), probe("waiting"))
    with launch("--jobs", "1") as process:
        lingering(board, "running")
        max(process.children(recursive=True), key=psutil.Process.num_threads).kill()
        assert finish(process).code == 3
    assert ["was lost" in reason for reason in sights().values()] == [False, True, True]


def test_an_address_where_nothing_listens_gets_one_line(gate):
    pytest.importorskip("ray")
    configure(case())
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        ran = gate("--ray", f"127.0.0.1:{ours.getsockname()[1]}")
    assert (ran.code, ran.out, ran.err.count("\n"), "no Ray cluster answers" in ran.err) == (3, "", 1, True)


def test_without_ray_the_message_names_the_extra(gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    configure(case())
    ran = gate("--ray", "auto")
    assert (ran.code, ran.err.count("\n"), "install graphparity[ray]" in ran.err) == (3, 1, True)


@pytest.mark.parametrize("address", ["", "local", "127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:1", "[::1"])
def test_an_address_of_the_wrong_form_is_refused(gate, address):
    configure(case())
    ran = gate("--ray", address)
    assert (ran.code, ran.err.count("\n"), "HOST:PORT" in ran.err) == (2, 1, True)
