"""`--ray`: the pool that runs the gate's cases on a Ray cluster.

Ray's driver runs in a worker. It retries a dead address for minutes, and ends its own process when it loses
the cluster, with a code that would read as a mismatch.
"""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self, TypeVar
from urllib.parse import urlsplit

from graphparity.base.dotted import Named
from graphparity.errors import CouldNotRun, Unavailable, UsageError
from graphparity.gate.spread.schedule import Ended, Need, PoolEvent
from graphparity.gate.task import Task
from graphparity.workers.worker import Worker

if TYPE_CHECKING:
    from graphparity.gate.spread.driver import Driver

T = TypeVar("T")

AUTO = "auto"
LEAST_WAIT_SECONDS = 120.0  # for a case to start, however short its timeout: Ray must first send the project
SILENCE_SECONDS = 120.0  # a Ray worker that lives says so every few seconds

_open_driver: Callable[[str, float, float], "Driver"] = Named(f"{__package__}.driver:Driver")
_DRIVER_SECONDS = 180.0
_REACH_SECONDS = 10.0
_DRIVER_ENV = {
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # under `ray job submit`, the job has a working_dir of its own
    "RAY_NUM_REDIS_GET_RETRIES": "2",  # Ray's 20 tries at a port that is not its head's take many minutes
}


class Cluster:
    """A pool of Ray nodes. The current folder is the project, and is sent to them."""

    def __init__(self, address: str, warn: Callable[[str], None]) -> None:
        self._address, self._warn = address, warn
        self._running: dict[str, Task] = {}
        self._loss: CouldNotRun | None = None

    def __enter__(self) -> Self:
        place = _host_and_port(self._address)
        if find_spec("ray") is None:
            raise Unavailable("--ray needs Ray; install graphparity[ray]")
        if place:
            _require_listener(self._address, place)
        with ExitStack() as stack:
            worker = Worker("Ray's driver", timeout=_DRIVER_SECONDS, env=_DRIVER_ENV, preload=False)
            self._worker = stack.enter_context(worker)
            try:
                self._driver = worker.open(_open_driver, self._address, LEAST_WAIT_SECONDS, SILENCE_SECONDS)
            except CouldNotRun as failure:
                raise CouldNotRun(f"cannot use the Ray cluster at {self._address}: {failure}") from None
            stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the driver's worker. Ray then stops any tasks that are still running."""
        with self._worker:
            if not self._running and not self._loss:
                self._worker.close()

    def start(self, task: Task, need: Need) -> bool:
        self._running[task.name] = task
        for warning in self._unless_lost(partial(self._driver.start, task, need)):
            self._warn(warning)
        return True

    def events(self) -> list[PoolEvent]:
        events = self._unless_lost(self._driver.events)
        if self._loss:
            events = [Ended(name, task.not_run(self._loss)) for name, task in self._running.items()]
        for event in events:
            if isinstance(event, Ended):
                del self._running[event.name]
        return events

    def _unless_lost(self, ask: Callable[[], list[T]]) -> list[T]:
        try:
            return [] if self._loss else ask()
        except CouldNotRun as failure:
            reason = f"the Ray cluster at {self._address} was lost: {failure}"
            self._loss = CouldNotRun(reason, failure.output)
            return []


def _host_and_port(address: str) -> tuple[str, int] | None:
    if address == AUTO:
        return None
    if "://" in address:
        raise UsageError(
            f"--ray takes no URL; run the gate on one of the cluster's nodes, with HOST:PORT or {AUTO}"
        )
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"--ray takes {AUTO}, or the HOST:PORT that `ray start --head` prints, not {address!r}")


def _require_listener(address: str, place: tuple[str, int]) -> None:
    try:
        socket.create_connection(place, _REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CouldNotRun(
            f"no Ray cluster answers at {address} ({cause}); check the address, or run `ray start --head`"
        ) from None
