"""`server(launch=...)`: a free port, a kept log, and nothing left running."""

import contextlib
import json

import psutil
import pytest

from engine_toy import PROMPTS, launch_words
from graphparity import Verdict, check


@pytest.fixture
def launched(toy, tmp_path):
    """Checks a launched toy against a running one, then that all of its processes end."""
    log = tmp_path / "logs" / "server.log"

    def run(*quirks, arguments=""):
        mode = f"server(launch={launch_words('sglang', *quirks)!r}, log={str(log)!r}, {arguments})"
        reference = f'server("{toy("sglang").url}")'
        (only,) = check("toy", mode, reference=reference, prompts=PROMPTS, steps=3, atol=0.01).checks
        greeting = json.loads(log.read_text().splitlines()[0])
        for pid in greeting["pids"]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                for _ in range(300):  # a killed process takes a moment to go
                    if process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 0.1)[1]:
                        break
                else:
                    pytest.fail(f"process {pid} outlived the check")
        return only, greeting["env"]

    return run


def test_a_launched_server_is_checked_and_its_log_is_named(launched, tmp_path):
    found, _ = launched("graphs")
    assert found.ok
    assert found.provenance["log"] == str(tmp_path / "logs" / "server.log")


def test_replay_does_not_prove_another_flag(launched):
    found, _ = launched("graphs", "--fused-kernel", "--mem-fraction-static", "0.5")
    assert found.verdict is Verdict.UNVERIFIED
    assert "no evidence that --fused-kernel took effect" in found.reasons[0]
    assert launched("graphs", "--fused-kernel", arguments="waive_evidence=True")[0].ok


def test_a_side_sets_and_unsets_variables_and_its_log_hides_the_key(launched, monkeypatch):
    for name, value in {"TOY_OFF": "1", "TOY_KEPT": "1", "TOY_KEY": "sk-very-secret"}.items():
        monkeypatch.setenv(name, value)
    _, seen = launched("graphs", arguments='env={"TOY_OFF": None, "TOY_ON": "2"}, api_key_env="TOY_KEY"')
    assert seen == {"TOY_KEPT": "1", "TOY_ON": "2", "TOY_KEY": "[the API key]"}


def test_a_server_that_dies_in_a_request_is_unverified_with_its_last_words(launched):
    found, _ = launched("dies")
    assert found.verdict is Verdict.UNVERIFIED
    assert "it exited with code 7" in found.reasons[0]
    assert "the toy is out of memory" in found.output


def test_a_server_that_exits_at_start_is_not_waited_for(launched):
    found, _ = launched("exits")
    assert "it never became healthy; it exited with code 1" in found.reasons[0]
    assert "no such model" in found.output


def test_a_server_that_never_becomes_healthy_is_unverified(launched):
    found, _ = launched("loading", arguments="startup=4")
    assert found.verdict is Verdict.UNVERIFIED
    assert "never became healthy" in found.reasons[0]
    assert "HTTP 503" in found.reasons[0]


def test_a_missing_program_is_unavailable():
    (found,) = check("toy", 'server(launch="no-such-server --fast")', atol=0.1).checks
    assert found.unavailable
    assert found.reasons == ("no-such-server is not installed, or not on PATH",)
