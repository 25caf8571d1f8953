"""Starts fork servers, and keeps the last few for reuse."""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphparity.base import registry
from graphparity.base.files import stamp_of
from graphparity.environment import Variables
from graphparity.outside import PACKAGES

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


def import_path(env: Mapping[str, str | None] | None = None) -> list[str]:
    """A worker's sys.path: ours, then the current directory. Users' `pkg:fn` may live in either.

    A PYTHONPATH in `env` replaces ours, as it would for a new Python. graphparity itself stays importable.
    """
    if not env or "PYTHONPATH" not in env:
        return _absolute([*sys.path, ""])
    theirs, ours = (
        _absolute(filter(None, (each.get("PYTHONPATH") or "").split(os.pathsep)))
        for each in (env, os.environ)
    )
    specs = filter(None, map(find_spec, PACKAGES))
    own = [str(Path(folder).parent) for spec in specs for folder in spec.submodule_search_locations or ()]
    return [*theirs, *(entry for entry in import_path() if entry not in ours or entry in own)]


def _absolute(entries: Iterable[str]) -> list[str]:
    return [os.path.abspath(entry) for entry in entries]  # noqa: PTH100 - links stay as they are


def fork_worker(
    descriptors: Sequence[int], env: Mapping[str, str | None], preload: Sequence[str], is_later: bool
) -> Variables:
    """Fork a worker. Returns the variables that it must yet set, in which its fork server differs.

    The first worker of a check looks for edits to what was imported, which is a third of the cost of a start.
    One that `is_later` does not.
    """
    merged = {"PYTHONUNBUFFERED": "1", **os.environ, **env}
    wanted = {name: value for name, value in merged.items() if value is not None and name not in _VOLATILE}
    path = import_path(env)
    if env.get("PYTHONPATH"):  # a relative one names another folder from another directory
        wanted["PYTHONPATH"] = os.pathsep.join(_absolute(wanted["PYTHONPATH"].split(os.pathsep)))
    with _lock:
        _servers[:] = [each for each in _servers if each.owner == os.getpid() and each.process.poll() is None]
        alike = [each for each in _servers if each.preload == tuple(preload)]
        nearest = sorted(alike, key=lambda each: len(each.lacks(wanted)))
        if server := next((each for each in nearest if each.can_serve(wanted)), None):
            _servers.remove(server)
        if server and not is_later and server.is_outdated():
            server.retire()
            server = None
        _servers.append(server := server or _ForkServer(wanted, preload, path))
        while len(_servers) > _MOST_SERVERS:  # a bare one starts again in no time, so those go first
            _servers.remove(oldest := min(_servers[:-1], key=lambda each: each.preload == registry.PRELOAD))
            oldest.stop()
        socket.send_fds(server.control, [b"w"], list(descriptors))
    return server.lacks(wanted)


class _ForkServer:
    def __init__(self, environment: dict[str, str], preload: Sequence[str], path: list[str]) -> None:
        self.preload, self.owner, self._environment = tuple(preload), os.getpid(), environment
        self.control, theirs = socket.socketpair()
        start = "import sys, runpy; sys.path[:] = {!r}; runpy.run_module({!r}, run_name='__main__')"
        program = start.format(path, "graphparity.workers.fork_server")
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
        read = self._report.get("variables")
        return read is not None and names.keys().isdisjoint(read)

    def is_outdated(self) -> bool:
        """Whether a file that it imported has changed since, as when a plugin is edited beside a notebook."""
        return any(stamp_of(file) != stamp for file, stamp in self._report.get("files", {}).items())

    @cached_property
    def _report(self) -> dict[str, Any]:
        """The variables and the files that its imports read, once they are done."""
        with suppress(OSError, ValueError), self.control.makefile("rb") as answer:
            self.control.sendall(b"?")
            return dict(json.loads(answer.readline()))
        return {}

    def retire(self) -> None:
        """It forks the workers that it has been asked for, and then ends."""
        self.control.close()
        self.process.wait()

    def stop(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


@atexit.register
def stop_fork_servers() -> None:
    while _servers:
        _servers.pop().stop()
