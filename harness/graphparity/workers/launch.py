"""Starts fork servers, and keeps the last few for reuse."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from graphparity.base import registry

_MOST_SERVERS = 4
_VOLATILE = ("PYTEST_CURRENT_TEST", "PWD", "OLDPWD", "_")

_servers: dict[object, "_ForkServer"] = {}
_lock = threading.Lock()


def import_path() -> list[str]:
    """A worker's sys.path: ours, then the current directory. Users' `pkg:fn` may live in either."""
    return [os.path.abspath(entry) for entry in (*sys.path, "")]  # noqa: PTH100 - links stay as they are


def fork_worker(descriptors: Sequence[int], env: Mapping[str, str | None], preload: Sequence[str]) -> None:
    """Fork a worker. Libraries read the environment as they load, so each has its own fork server."""
    merged = {"PYTHONUNBUFFERED": "1", **os.environ, **env}
    environment = {
        name: value for name, value in merged.items() if value is not None and name not in _VOLATILE
    }
    key = (os.getpid(), tuple(preload), frozenset(environment.items()))
    with _lock:
        server = _servers.pop(key, None)
        if server is None or server.process.poll() is not None:
            server = _ForkServer(environment, preload)
        _servers[key] = server
        while len(_servers) > _MOST_SERVERS:
            older = list(_servers)[:-1]  # a bare one starts again in no time, so those go first
            _servers.pop(min(older, key=lambda other: _servers[other].preloaded)).stop()
        socket.send_fds(server.control, [b"w"], list(descriptors))


class _ForkServer:
    def __init__(self, environment: dict[str, str], preload: Sequence[str]) -> None:
        self.preloaded = tuple(preload) == registry.PRELOAD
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

    def stop(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


@atexit.register
def stop_fork_servers() -> None:
    while _servers:
        _servers.popitem()[1].stop()
