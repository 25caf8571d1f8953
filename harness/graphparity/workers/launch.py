"""Starts nurseries, and keeps the last few for reuse."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from graphparity import registry

_MOST_NURSERIES = 4
_VOLATILE = ("PYTEST_CURRENT_TEST", "PWD", "OLDPWD", "_")

_nurseries: dict[object, "_Nursery"] = {}
_lock = threading.Lock()


def import_path() -> list[str]:
    """Ours, then the current directory: users' `pkg:fn` may live in either."""
    return [os.path.abspath(entry) for entry in (*sys.path, "")]  # noqa: PTH100 - links stay as they are


def fork_worker(descriptors: Sequence[int], env: Mapping[str, str | None], preload: Sequence[str]) -> None:
    """Libraries read the environment as they load, so each environment has a nursery of its own."""
    merged = {"PYTHONUNBUFFERED": "1", **os.environ, **env}
    environment = {
        name: value for name, value in merged.items() if value is not None and name not in _VOLATILE
    }
    key = (os.getpid(), tuple(preload), frozenset(environment.items()))
    with _lock:
        nursery = _nurseries.pop(key, None)
        if nursery is None or nursery.process.poll() is not None:
            nursery = _Nursery(environment, preload)
        _nurseries[key] = nursery
        while len(_nurseries) > _MOST_NURSERIES:
            older = list(_nurseries)[:-1]  # a bare one starts again in no time, so those go first
            _nurseries.pop(min(older, key=lambda other: _nurseries[other].preloaded)).stop()
        socket.send_fds(nursery.control, [b"w"], list(descriptors))


class _Nursery:
    def __init__(self, environment: dict[str, str], preload: Sequence[str]) -> None:
        self.preloaded = tuple(preload) == registry.PRELOAD
        self.control, theirs = socket.socketpair()
        start = "import sys, runpy; sys.path[:] = {!r}; runpy.run_module({!r}, run_name='__main__')"
        program = start.format(import_path(), "graphparity.workers.nursery")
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

    def stop(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


@atexit.register
def stop_nurseries() -> None:
    while _nurseries:
        _nurseries.popitem()[1].stop()
