"""Starts fork servers, and keeps the last few for reuse."""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from graphparity.base import registry
from graphparity.environment import Variables

_MOST_SERVERS = 4
_VOLATILE = ("PYTEST_CURRENT_TEST", "PWD", "OLDPWD", "_")

# How the variables begin that native code reads as it loads, where no Python can see it do so.
_NATIVE = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC", "LC_", "LANG", "TZ", "NPY_", "OPENBLAS_", "OMP_", "GOMP_", "KMP_"),
    *("MKL_", "DNNL_", "ONEDNN_", "ATEN_", "C10_", "GLOG_", "TORCH", "PYTORCH_", "FBGEMM_", "TRITON_", "HF_"),
    *("CUDA", "CUBLAS", "CUDNN", "NCCL_", "NVIDIA_", "HIP", "ROC", "HSA_", "SYCL_", "ONEAPI_", "ZE_"),
)
_servers: list["_ForkServer"] = []
_lock = threading.Lock()


def import_path() -> list[str]:
    """A worker's sys.path: ours, then the current directory. Users' `pkg:fn` may live in either."""
    return [os.path.abspath(entry) for entry in (*sys.path, "")]  # noqa: PTH100 - links stay as they are


def fork_worker(
    descriptors: Sequence[int], env: Mapping[str, str | None], preload: Sequence[str]
) -> Variables:
    """Fork a worker. Returns the variables that it must yet set, in which its fork server differs."""
    merged = {"PYTHONUNBUFFERED": "1", **os.environ, **env}
    wanted = {name: value for name, value in merged.items() if value is not None and name not in _VOLATILE}
    with _lock:
        _servers[:] = [each for each in _servers if each.owner == os.getpid() and each.process.poll() is None]
        alike = [each for each in _servers if each.preload == tuple(preload)]
        nearest = sorted(alike, key=lambda each: len(each.lacks(wanted)))
        if server := next((each for each in nearest if each.can_serve(wanted)), None):
            _servers.remove(server)
        _servers.append(server := server or _ForkServer(wanted, preload))
        while len(_servers) > _MOST_SERVERS:  # a bare one starts again in no time, so those go first
            _servers.remove(oldest := min(_servers[:-1], key=lambda each: each.preload == registry.PRELOAD))
            oldest.stop()
        socket.send_fds(server.control, [b"w"], list(descriptors))
    return server.lacks(wanted)


class _ForkServer:
    def __init__(self, environment: dict[str, str], preload: Sequence[str]) -> None:
        self.preload, self.owner, self._environment = tuple(preload), os.getpid(), environment
        self.control, theirs = socket.socketpair()
        start = "import sys, runpy; sys.path[:] = {!r}; runpy.run_module({!r}, run_name='__main__')"
        program = start.format(import_path(), "graphparity.workers.fork_server")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno()), *preload],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops everything
            )

    def lacks(self, wanted: Mapping[str, str]) -> Variables:
        own = self._environment
        return {
            name: wanted.get(name) for name in own.keys() | wanted.keys() if own.get(name) != wanted.get(name)
        }

    def can_serve(self, wanted: Mapping[str, str]) -> bool:
        """Libraries read variables as they load, so it cannot if one of those differs."""
        if not (names := self.lacks(wanted)):
            return True
        if any(name.startswith(_NATIVE) for name in names):
            return False
        return self._read is not None and self._read.isdisjoint(names)

    @cached_property
    def _read(self) -> set[str] | None:
        """The variables that its imports read, once they are done. None if that is not known."""
        with suppress(OSError, ValueError, TypeError), self.control.makefile("rb") as report:
            return set(json.loads(report.readline()))
        return None

    def stop(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


@atexit.register
def stop_fork_servers() -> None:
    while _servers:
        _servers.pop().stop()
