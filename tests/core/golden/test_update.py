import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from adopted_project import GOLDEN, case, configure, patch
from graphparity.store.baseline import read_golden


def test_a_change_within_the_noise_leaves_the_bytes_alone(graphparity, blessed):
    data = json.loads(blessed)
    data["requests"][0]["anchor"][0]["probe_logprobs"][3] += 2e-7
    data["provenance"]["torch"] = "1.0"
    GOLDEN.write_text(nudged := json.dumps(data))
    Path("golden/orphan.json").write_bytes(blessed)
    ran = graphparity("golden", "update")
    assert (ran.code, ran.out.split()[0], GOLDEN.read_text()) == (0, "UNCHANGED", nudged)
    assert Path("golden/orphan.json").exists()


def test_an_update_says_how_far_the_numbers_moved_and_a_dry_run_writes_nothing(graphparity, blessed):
    Path("upgraded").touch()
    before = read_golden(GOLDEN)
    dry = graphparity("golden", "update", "--dry-run")
    assert (dry.code, GOLDEN.read_bytes()) == (0, blessed)
    ran = graphparity("golden", "update")
    assert dry.out.replace(" (a dry run: nothing was written)", "") == ran.out
    moved = float(ran.out.split("moved by up to ")[1].split()[0])
    assert (
        0 < abs(read_golden(GOLDEN).trace.token_logprobs[0] - before.trace.token_logprobs[0]) <= moved < 0.1
    )
    assert graphparity("golden", "check").code == 0


def test_a_stale_file_is_written_anew(graphparity, blessed):
    configure(case(steps=3))
    ran = graphparity("golden", "update")
    assert (ran.code, ran.out.split()[0]) == (0, "UPDATED")
    assert "steps was 4, and is 3" in ran.out
    assert len(read_golden(GOLDEN).trace.tokens) == 6


def test_a_case_whose_mode_mismatches_is_blessed_only_by_force(graphparity, blessed_bytes):
    configure(case(modes=[patch("skewed")]))
    refused = graphparity("golden", "update")
    assert (refused.code, GOLDEN.exists()) == (1, False)
    assert "REFUSED" in refused.out
    assert graphparity("golden", "update", "--force").code == 0
    assert GOLDEN.read_bytes() == blessed_bytes  # the reference's numbers, never the mode's


def test_a_file_with_conflict_markers_is_replaced(graphparity, blessed):
    GOLDEN.write_bytes(b"<<<<<<< ours\n" + blessed)
    assert graphparity("golden", "update").code == 0
    assert GOLDEN.read_bytes() == blessed


def test_a_newer_or_foreign_file_is_never_replaced(graphparity, blessed):
    for content in (blessed.replace(b'"schema": 2', b'"schema": 3'), b'{"name": "my package"}'):
        GOLDEN.write_bytes(content)
        assert graphparity("golden", "update", "--force").code == 2
        assert GOLDEN.read_bytes() == content


def test_a_fixed_tolerance_of_zero_survives_being_stored(graphparity):
    configure(case(atol=0))
    assert graphparity("golden", "update").code == 0
    assert graphparity("golden", "check").code == 0
    Path("upgraded").touch()
    assert graphparity("golden", "check").code == 1


def test_a_process_killed_during_an_update_leaves_the_old_file_whole(graphparity, blessed):
    Path("upgraded").touch()
    program = (
        "import os, signal; from graphparity.cli.main import main;"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL);"
        "main(['golden', 'update', '-q'])"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -signal.SIGKILL
    assert GOLDEN.read_bytes() == blessed
    assert list(GOLDEN.parent.glob("*.json")) == [GOLDEN]
