"""A full disk, a read-only folder and a shared folder end in a message or a right result."""

import ctypes
import json
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from adopted_project import GOLDEN, case, command, configure
from graphparity import UsageError
from graphparity.base.files import require_writable
from graphparity.pytest_plugin.fixture import SharedMemo
from graphparity.store.results import read_result
from stored_samples import SAMPLES

COMPARE = ("compare", SAMPLES / "reference.json", SAMPLES / "candidate.json")
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*words, before=None, prefix=()):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": "1"}
    whole = [*prefix, sys.executable, *map(str, words)]
    ran = subprocess.run(whole, env=env, preexec_fn=before, capture_output=True, text=True, check=False)
    assert "Traceback" not in ran.stdout + ran.stderr, ran
    return ran


def graphparity(*words, **options):
    return python("-m", "graphparity", *words, **options)


def room_for(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def bound_by_permissions():
    """Root writes anywhere, unless the program that it starts loses that power."""
    ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)


@pytest.mark.parametrize(("room", "verdict"), [(0, ""), (100, "PASS")])
def test_a_full_disk_keeps_the_old_file_and_says_so(room, verdict):
    Path("result.json").write_text("old")
    ran = graphparity(*COMPARE, "--json", "result.json", before=room_for(room))
    assert (ran.returncode, ran.stdout[:4]) == (2, verdict)
    assert "cannot write result.json: File too large; make room" in ran.stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("result.json", "old")]


def test_a_full_device_is_named(capsys):
    ran = command(capsys)(*COMPARE, "--json", "/dev/full")
    assert (ran.code, "No space left on device" in ran.err) == (2, True)


def test_with_no_room_for_temporary_files_a_check_is_unverified():
    ran = graphparity("check", "--mode", "graph", before=room_for(0))
    assert (ran.returncode, "temporary" in ran.stdout + ran.stderr) == (3, True)


@pytest.mark.slow
def test_a_full_temporary_folder_still_gives_the_right_verdict():
    Path("small").mkdir()
    script = 'mount -t tmpfs -o size=4k none small && TMPDIR="$PWD/small" exec "$@"'
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh")
    if subprocess.run(["env", *prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine lets no test mount a tmpfs")
    # It fills after Python has chosen it, as it would in the middle of a run.
    program = (
        "import sys, tempfile; tempfile.gettempdir(); open('small/filler', 'w').write('x' * 4096);"
        "from graphparity.cli.main import main; sys.exit(main())"
    )
    words = ["--mode", 'patch("adoption_faults:skewed")', "--prompt-json", '["a"]', "--steps", 2]
    ran = python("-c", program, "check", *words, "--json", "result.json", prefix=prefix)
    assert (ran.returncode, read_result("result.json").verdict) == (1, "mismatch"), ran


def test_pytest_says_when_its_result_could_not_be_written():
    Path("test_it.py").write_text("def test_it(): pass")
    ran = python("-m", "pytest", "--parity-json=/dev/full", "-p", "no:cacheprovider")
    assert (ran.returncode, "--parity-json: cannot write /dev/full" in ran.stdout) == (4, True)


def test_pytest_workers_that_cannot_share_a_reference_compute_their_own():
    assert SharedMemo(Path("/dev/full")).once("key", lambda: 7) == 7


@pytest.mark.parametrize("words", [(*COMPARE, "--json", GOLDEN), ("golden", "update")])
def test_a_read_only_folder_is_refused_before_anything_runs(words):
    configure(case())
    GOLDEN.parent.mkdir()
    GOLDEN.write_text("old")
    GOLDEN.parent.chmod(0o555)
    if not subprocess.run(["test", "-w", "golden"], preexec_fn=bound_by_permissions, check=False).returncode:
        pytest.skip("this process cannot give up writing everywhere")
    ran = graphparity(*words, before=bound_by_permissions)
    assert (ran.returncode, ran.stdout, GOLDEN.read_text()) == (2, "", "old")
    assert "golden is not a writable folder" in ran.stderr


def test_a_loop_of_links_is_refused():
    Path("loop").symlink_to("loop")
    with pytest.raises(UsageError, match="cannot write loop"):
        require_writable("loop/result.json")


def test_runs_that_write_one_result_leave_a_whole_one():
    def compare(atol):
        return graphparity(*COMPARE, "--atol", atol, "--json", "new/result.json").returncode

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(compare, (1, 2, 3))) == [0] * 3
    assert read_result("new/result.json").checks[0].tally.sensitivity in (2, 4, 6)
    assert [path.name for path in Path("new").iterdir()] == ["result.json"]


@pytest.mark.slow
def test_two_updates_of_one_golden_folder_leave_a_file_that_matches(capsys):
    configure(case())
    GOLDEN.parent.mkdir()
    Path("golden/orphan.json").write_text(json.dumps({"kind": "graphparity golden"}))
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(graphparity, "golden", "update", "--prune") for _ in range(2)]
    assert [run.result().returncode for run in runs] == [0, 0]
    assert list(GOLDEN.parent.iterdir()) == [GOLDEN]
    assert command(capsys)("golden", "check").code == 0
