"""Ops and a patch that tell where they ran, or harm the process that holds their case. No torch is imported.

They talk to the test through the folder that the project's file `board` names.
"""

import json
import os
import signal
import time
from pathlib import Path

import psutil

from graphparity.errors import CouldNotRun

# For `python -c`. A shell's background job inherits an ignored SIGINT, so this restores it.
COMMAND_LINE = """
import signal, sys
from graphparity.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""


def probe(name, then="report", device="cuda", **more):
    """An `[[op]]` table that is unverified, with what it saw as its reason."""
    keys = dict.fromkeys(("reference", "candidate"), "os:getpid") | {"inputs": f"spread_probes:{then}"}
    keys |= {"name": name, "device": device, **more}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None)
    return f'[[op]]\n{lines}env = {{ PROBE = "{name}" }}\n'


def sights(path="gate.json"):
    return {check["name"]: check["reasons"][0] for check in json.loads(Path(path).read_text())["checks"]}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def report():
    raise CouldNotRun(
        f"GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}, threads {os.environ['OMP_NUM_THREADS']}"
    )


def meet():
    """Ends only if another case runs at the same time."""
    _sign()
    wait_until(lambda: len(list(_board().iterdir())) > 1)
    report()


def linger():
    _sign()
    time.sleep(600)


def kill_host(number=signal.SIGKILL):
    _host().send_signal(number)
    time.sleep(600)


def kill_host_once(number=signal.SIGKILL):
    if not (_board() / "struck").exists():
        (_board() / "struck").write_text(str(_host().pid))
        kill_host(number)
    report()


def freeze_host_once():
    kill_host_once(signal.SIGSTOP)


def skew_or_kill(model):
    """A faulty patch. If the test has armed it, it first kills its Ray worker."""
    if (_board() / "armed").exists():
        (_board() / "armed").unlink()
        kill_host()
    model.lm_head.weight.data *= 1.05


def _board():
    return Path(Path("board").read_text())


def _sign():
    (_board() / os.environ["PROBE"]).write_text(str(os.getpid()))


def _host():
    """A Ray worker, or else a job: the nearest ancestor that was started without the case's variables."""
    parents = psutil.Process().parents()
    if on_ray := [parent for parent in parents if "".join(parent.cmdline()).startswith("ray::")]:
        return on_ray[0]
    assert "PROBE" in os.environ
    return next(parent for parent in parents if "PROBE" not in parent.environ())
