"""The parent's handle on one worker process."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from operator import methodcaller
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from graphparity.base import registry
from graphparity.base.words import Progress, silent, telling_lines
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.environment import HIDDEN, is_hidden, redacted
from graphparity.errors import CouldNotRun, UsageError
from graphparity.mode import Mode
from graphparity.outside import UNCACHED_COMPILERS
from graphparity.workers.launch import fork_worker, import_path
from graphparity.workers.sharing import own_turn

P = ParamSpec("P")
T = TypeVar("T")

_START_SECONDS = 300.0  # importing torch from a cold network disk
_CLOSE_SECONDS = 30.0
_OUTPUT_BYTES, _LINE_BYTES, _LOG_BYTES = 4000, 400, 2**22
_LONG_OUTPUT = 40  # lines; more than a traceback has
_BARE_PRELOAD = ("graphparity.runner",) if sys.platform == "linux" else ()  # elsewhere numpy may not fork
# By default an idle OpenMP thread spins for milliseconds, and keeps a busy neighbour off its core.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}
_SPIN_SETTINGS = {*_SHORT_SPIN, "OMP_WAIT_POLICY"}
# A GPU's driver does not survive a fork. With this, asking whether there is one does not start it.
_DRIVER_ASLEEP = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

# When this socket's other end closes, the workers of the thread that holds it are no longer wanted.
cancellation: ContextVar[socket.socket | None] = ContextVar("cancellation", default=None)
_forks_reach: dict[object, bool] = {}
_try_device: Callable[[str], None] = registry.DEVICE_TRIAL


class Cancelled(BaseException):
    """A worker's run was cancelled. It is no Exception, so that nothing records it as a verdict."""


@dataclass(frozen=True)
class _Remote:
    """Stands in for the object that a worker has opened."""

    send: Callable[[Callable[..., Any]], Any]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.send(methodcaller(method, *args, **kwargs))


class Worker(AbstractContextManager["Worker"]):
    """A fresh process. Whatever goes wrong in it is raised here as CouldNotRun or UsageError."""

    def __init__(
        self,
        name: str,
        *,
        timeout: float,
        device: str = "cpu",
        env: Mapping[str, str | None] | None = None,
        preload: bool = True,
        progress: Progress = silent,
        is_later: bool = False,
    ) -> None:
        """Start a worker. With `preload` it has torch imported, if such a fork can use the device."""
        env = {name: _value_of(name, value) for name, value in (env or {}).items()}
        if hidden := [name for name, value in env.items() if is_hidden(name, value)]:
            env[HIDDEN] = "=".join(hidden)  # the one sign that no name holds
        self._import_path = import_path(env)
        forked = {**_forked_environment(device), **env}
        preload = preload and sys.platform == "linux" and (device == "cpu" or _fork_reaches(device, forked))
        env = forked if preload else env
        self._name, self._timeout, self._progress = name, timeout, progress
        self._variables = {**os.environ, **env}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the worker
        channel, their_channel = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        self._channel = Connection(channel.detach())
        with their_channel, their_lifeline:
            descriptors = [their_channel.fileno(), their_lifeline.fileno(), self._log.fileno()]
            imports = registry.PRELOAD if preload else _BARE_PRELOAD
            self._late_variables = fork_worker(descriptors, env, imports, is_later)
        self._started = False

    def __exit__(self, *exception: object) -> None:
        """Let go of the lifeline, and wait for the supervisor to say that the worker's group is gone."""
        with self._log, self._channel, self._lifeline, contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            if self._started:
                wait([self._lifeline], _CLOSE_SECONDS)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function in the worker. It, its arguments and its value must be fit for pickle."""
        return cast(T, self._request("call", partial(function, *args, **kwargs)))

    def open(self, factory: Callable[P, AbstractContextManager[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Build a context manager in the worker, and enter it. Each method of what is returned runs there."""
        self._request("open", partial(factory, *args, **kwargs))
        return cast(T, _Remote(partial(self._request, "method")))

    def close(self) -> None:
        """Let the opened object tidy up. It is killed afterwards in any case."""
        with contextlib.suppress(CouldNotRun):
            self._exchange(("close", None), _CLOSE_SECONDS)

    def _request(self, verb: str, function: Callable[..., Any]) -> Any:
        if not self._started:
            self._exchange((Path.cwd(), self._import_path, self._late_variables), _START_SECONDS)
            self._started = True
        return self._exchange((verb, function), self._timeout)

    def _exchange(self, message: object, timeout: float) -> Any:
        try:
            self._channel.send(message)
            kind, value = self._receive(timeout)
            while kind == "progress":
                if value:
                    self._progress(value.within(self._name))
                kind, value = self._receive(timeout)
        except (EOFError, OSError):
            raise CouldNotRun(f"{self._name} {self._cause_of_death()}", self._output()) from None
        if kind == "raised":
            raise CouldNotRun(f"{self._name} raised {value}", self._output())
        if kind == "error":
            raise value
        return value

    def _receive(self, timeout: float) -> tuple[str, Any]:
        deadline = time.monotonic() + timeout
        cancellations = list(filter(None, [cancellation.get()]))
        while not (ready := wait([self._channel, self._lifeline, *cancellations], min(timeout, 60))):
            if time.monotonic() >= deadline:
                raise CouldNotRun(
                    f"{self._name} timed out: it hung, or was silent for {timeout:g} s; "
                    "if it is only slow, raise the timeout",
                    self._output(),
                )
        if any(end in ready for end in cancellations):
            raise Cancelled
        if self._channel not in ready:
            raise EOFError
        answer: tuple[str, Any] = self._channel.recv()
        return answer

    def _cause_of_death(self) -> str:
        try:
            status = int(self._lifeline.recv(16)) if wait([self._lifeline], 5) else None
        except (OSError, ValueError):
            status = None
        return "could not be started, or lost contact" if status is None else how_it_ended(status)

    def _output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES))
        # Python's crash handler ends on our own frames and a list of modules, which would bury the rest.
        lines = redacted(tail.decode(errors="replace"), self._variables).splitlines()
        crash = next((n for n, line in enumerate(lines) if line.startswith("Fatal Python error")), len(lines))
        kept = [line for line in lines[: crash + 7] if line.strip() and not line.startswith("Extension mod")]
        output = "\n".join(kept)[-_OUTPUT_BYTES:]
        errors = [line[:_LINE_BYTES] for line in telling_lines(kept) if line not in output]
        if not errors and len(kept) <= _LONG_OUTPUT:
            return output
        return "\n".join([*errors, output, *_saved("\n".join(lines))])


def _saved(output: str) -> list[str]:
    with contextlib.suppress(OSError):  # the disk may be full
        with tempfile.NamedTemporaryFile("w", prefix="graphparity-", suffix=".log", delete=False) as file:
            file.write(f"{output}\n")
        return [f"(all of it is in {file.name})"]
    return []


def how_it_ended(status: int) -> str:
    """A process's exit status in words. A negative one is a signal."""
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), most likely for running out of memory"
    if status < 0:
        names = {member.value: member.name for member in signal.Signals}
        return f"crashed with {names.get(-status, -status)} ({signal.strsignal(-status)})"
    return f"exited early with code {status}"


def _value_of(name: str, given: str | None) -> str | None:
    """A stored result holds `$NAME` in place of a secret."""
    if given == f"${name}" and name not in os.environ:
        raise UsageError(f"{name} may be a secret, so no result keeps its value; export it")
    return os.environ[name] if given == f"${name}" else given


def _forked_environment(device: str) -> dict[str, str | None]:
    if device == "cpu":  # kept away from every GPU
        return {"CUDA_VISIBLE_DEVICES": "", **({} if _SPIN_SETTINGS & os.environ.keys() else _SHORT_SPIN)}
    inherited = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", *_SHORT_SPIN)}
    return {**inherited, **_DRIVER_ASLEEP}


def _fork_reaches(device: str, env: Mapping[str, str | None]) -> bool:
    """Whether a forked worker can use the device. Tried once, as any import may have started the driver."""
    key = (device, frozenset(env.items()))
    if key not in _forks_reach:
        try:
            with Worker("the device's trial", timeout=_START_SECONDS, env=env) as worker:
                worker.call(_try_device, device)
            _forks_reach[key] = True
        except (CouldNotRun, UsageError):
            _forks_reach[key] = False
    return _forks_reach[key]


@contextlib.contextmanager
def worker_for(
    case: Case, name: str, progress: Progress = silent, mode: Mode | None = None, is_later: bool = False
) -> Iterator[Worker]:
    """A fresh worker with the case's timeout, device and variables, and with those of the mode's engine."""
    engine = mode and engine_of(mode)
    env, preload = (case.env | engine.env, engine.preloads) if engine else (case.env, True)
    if not preload:  # any plugin may be installed in an engine
        env = {**{name: x for name, x in UNCACHED_COMPILERS.items() if name not in os.environ}, **env}
    turn = contextlib.nullcontext() if case.model.startswith(registry.TINY_PREFIX) else own_turn(case.device)
    start = partial(Worker, name, timeout=case.timeout, device=case.device, progress=progress)
    with turn, start(env=env, preload=preload, is_later=is_later) as worker:
        yield worker
