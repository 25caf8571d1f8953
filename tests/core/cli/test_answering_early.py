import os
import pty
import subprocess
import sys

from checking import PROMPTS, TRACED
from graphparity import check
from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case

GROSS = 'patch("reach_patches:logits_rolled")'


def test_a_cheap_mode_s_verdict_and_its_twin_s_come_before_a_compiler_starts():
    events = []
    case = make_case("tiny:llama,layers=1", [TRACED, "graph"], prompts=PROMPTS, steps=3, dtype="bfloat16")
    result = run_case(case, events.append, announce=events.append)
    first_graph = next(at for at, event in enumerate(events) if "compiling" in str(event))
    assert [event.mode for event in events[:first_graph] if hasattr(event, "verdict")] == ["graph"] * 2
    assert result.ok and [found.mode for found in result.checks] == [TRACED, TRACED, "graph", "graph"]


def test_fail_fast_finds_a_gross_fault_in_the_first_batches_and_runs_nothing_more():
    messages = []
    skipped, found = check(
        "tiny:llama", [TRACED, GROSS], fail_fast=True, dtype="bfloat16", progress=messages.append
    ).checks
    assert (found.verdict, len(found.workload.batches)) == ("mismatch", 4) and "--fail-fast" in found.rerun
    assert skipped.verdict == "unverified" and "--fail-fast" in skipped.reasons[0]
    assert not any("twin" in message or "compil" in message for message in map(str, messages))


def test_fail_fast_still_finds_a_late_fault_and_passes_only_on_the_whole_workload():
    late, healthy = ('inject("prompt-scores-unwritten")', 'inject("rows-alone")')
    assert check("tiny:llama", late, fail_fast=True, effort="quick").verdict == "mismatch"
    fast, whole = (
        check("tiny:llama", healthy, fail_fast=each, effort="quick").checks[0] for each in (True, False)
    )
    assert fast.ok and fast.tally == whole.tally


def test_a_terminal_gets_a_bar_for_each_side():
    command = [sys.executable, "-m", "graphparity", "check", "--mode=graph", "--effort=quick", "--no-cache"]
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b"".join(iter(lambda: read(ours), b"")).decode()
        assert process.stdout.read().startswith(b"PASS")
    os.close(ours)
    assert "the reference (eager)" in shown and "the candidate (graph)" in shown and "━" in shown


def read(terminal):
    try:
        return os.read(terminal, 4096)
    except OSError:  # its last writer has gone
        return b""
