"""A server that we launch. It stays in the worker's process group, which is killed whatever happens."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from graphparity.environment import redacted
from graphparity.errors import Unavailable, UsageError
from graphparity_modes.engines.servers.client import hide

HOST = "127.0.0.1"

_GRACE_SECONDS = 10.0
_TAIL_LINES = 30
# llama.cpp states its attention and cache types only at this level. Builds differ in the variable's name.
_TELLING = {"LLAMA_LOG_VERBOSITY": "4", "LLAMA_ARG_LOG_VERBOSITY": "4", "LLAMA_ARG_ENDPOINT_METRICS": "1"}


class Process:
    def __init__(self, command: Sequence[str], log: str | None, key: str) -> None:
        port = str(_free_port())
        if not any("{port}" in word for word in command):
            command = [*command, "--host", HOST, "--port", port]
        self.url = f"http://{HOST}:{port}"
        self.log_path = Path(log or _new_log())
        self._lines: list[str] = []
        words = [word.replace("{port}", port).replace("{host}", HOST) for word in command]
        try:
            self._child = subprocess.Popen(
                words,
                env=_TELLING | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except FileNotFoundError:
            raise missing_program(words[0]) from None
        except OSError as error:
            raise UsageError(f"cannot run {words[0]}: {error.strerror}") from None
        self._copier = threading.Thread(target=self._copy_output, args=(key,), daemon=True)
        self._copier.start()

    @property
    def log(self) -> str:
        return "".join(self._lines)

    @property
    def tail(self) -> str:
        return "".join([redacted(line)[:400] for line in self._lines if line.strip()][-_TAIL_LINES:])

    def ending(self, patience: float = 0.0) -> str | None:
        """How the server exited, or None if it is still running after `patience` seconds."""
        try:
            code = self._child.wait(patience)
        except subprocess.TimeoutExpired:
            return None
        self._copier.join(1)
        return f"died of signal {-code}" if code < 0 else f"exited with code {code}"

    def stop(self) -> None:
        """Terminate the server so that it can release its devices, and kill it if it does not exit."""
        self._child.terminate()
        if self.ending(_GRACE_SECONDS) is None:
            self._child.kill()

    def _copy_output(self, key: str) -> None:
        assert self._child.stdout is not None
        for raw in self._child.stdout:
            self._lines.append(line := hide(key, raw.decode(errors="replace")))
            # A full disk must not stop this loop, or the server would block on its pipe.
            with contextlib.suppress(OSError), self.log_path.open("a", encoding="utf-8") as file:
                file.write(line)


def missing_program(name: str) -> Unavailable:
    return Unavailable(f"{name} is not installed, or not on PATH")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _new_log() -> str:
    descriptor, path = tempfile.mkstemp(prefix="graphparity-server-", suffix=".log")
    os.close(descriptor)
    return path
