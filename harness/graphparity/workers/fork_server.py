"""The process that workers are forked from. It imports the heavy packages once and never computes."""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from unittest import mock

from graphparity.base.dotted import loaded_files
from graphparity.base.files import stamp_of
from graphparity.workers.serve import serve


def fork_on_request(control: socket.socket, preload: list[str]) -> None:
    loaded = threading.Event()
    watcher = threading.Thread(target=_exit_with_parent, args=(os.getppid(), loaded), daemon=True)
    watcher.start()
    gc.disable()
    read = _import_all(preload)
    # A device's plugin brings native code of its own, which may have read any variable.
    is_known = "torch" not in sys.modules or not entry_points(group="torch.backends")
    files = {file: stamp_of(file) for file in loaded_files()}
    report = json.dumps({"variables": sorted(read) if is_known else None, "files": files})
    gc.freeze()  # a collection in a worker would otherwise copy every page that it visits
    gc.enable()
    loaded.set()
    watcher.join()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (request := socket.recv_fds(control, 1, 3))[0]:
        if not (descriptors := request[1]):  # it asks for the report, which a full disk must not lose
            control.sendall(f"{report}\n".encode())
        elif os.fork() == 0:
            control.close()
            _supervise(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _import_all(modules: list[str]) -> set[str]:
    """Returns the variables that they looked at or set."""
    kind, seen = type(os.environ), set()

    def watched(method: Callable[..., object]) -> Callable[..., object]:
        def access(environ: object, name: str | bytes, *value: object) -> object:
            seen.add(os.fsdecode(name))
            return method(environ, name, *value)

        return access

    with mock.patch.multiple(
        kind, __getitem__=watched(kind.__getitem__), __setitem__=watched(kind.__setitem__)
    ):
        for name in modules:
            with contextlib.suppress(Exception):  # the worker meets the same error, and can report it
                import_module(name)
    return seen


def _exit_with_parent(parent: int, loaded: threading.Event) -> None:
    while not loaded.wait(0.1):
        if os.getppid() != parent:
            os._exit(0)


def _supervise(channel: int, lifeline: int, log: int) -> None:
    """Run one worker. Kill its whole group when it ends, or when the parent lets go or dies."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    worker = os.fork()
    if worker == 0:
        os.setpgid(0, 0)
        os.close(lifeline)
        os.set_inheritable(channel, False)
        os.dup2(log, 1)
        os.dup2(log, 2)
        try:
            serve(channel)
        finally:
            os._exit(1)
    os.close(channel)
    with contextlib.suppress(OSError):  # the worker may have got there first
        os.setpgid(worker, worker)

    def kill_group() -> None:
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)

    def watch_parent() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        kill_group()

    threading.Thread(target=watch_parent, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    kill_group()
    with contextlib.suppress(OSError):
        os.write(lifeline, str(status).encode())
    os._exit(0)


if __name__ == "__main__":
    fork_on_request(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
