"""A real Ray cluster that can reach nothing but its own loopback interface.

With usage statistics off, Ray still asks cloud metadata services where it is, unless it finds a bootstrap
file, and it learns its own address by opening a socket towards a public DNS server. So it is configured
for loopback, and also lives in a network namespace of its own, where the gate joins it.
"""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from spread_probes import wait_until

HOST = "127.0.0.2"  # given 127.0.0.1, Ray would look for an outer address in its place
ADDRESS = f"{HOST}:6379"
ISOLATE = ("unshare", "--map-root-user", "--net")

_MANY_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_RAISE_LOOPBACK_THEN_RUN = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execv(sys.argv[1], sys.argv[1:])
"""


def can_isolate():
    try:
        return subprocess.run([*ISOLATE, "nsenter", "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


class LoopbackCluster:
    def __init__(self, home):
        self.home, self.head = Path(home), None
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        # The nodes get no PYTHONPATH: whatever they import of the project, the gate must have sent.
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "RAY_TMPDIR": home,
            _MANY_NODES: "0",  # on any system, this keeps Ray to loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a worker
            "RAY_enable_worker_prestart": "0",
        }

    def inside(self, *command):
        return ["nsenter", f"--target={self.head.pid}", "--user", "--net", "--preserve-credentials", *command]

    @contextmanager
    def node(self, gpus):
        """The first is the head. Its GPUs are only declared."""
        start = [
            sys.executable,
            "-u",
            "-m",
            "ray.scripts.scripts",
            "start",
            "--block",
            "--disable-usage-stats",
        ]
        start += [f"--node-ip-address={HOST}", "--num-cpus=2", f"--num-gpus={gpus}"]
        start += [f"--object-store-memory={80 * 2**20}", "--dashboard-agent-listen-port=0"]
        if self.head:
            command = self.inside("env", f"{_MANY_NODES}=1", *start, f"--address={ADDRESS}")
        else:
            start += ["--head", "--include-dashboard=false"]
            command = [*ISOLATE, sys.executable, "-c", _RAISE_LOOPBACK_THEN_RUN, *start]
        log = self.home / f"node-{gpus}.log"
        with log.open("w") as output:
            process = psutil.Popen(command, env=self.env, cwd=self.home, stdout=output, stderr=output)
        self.head = self.head or process
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            _kill_tree(process)


def _kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
