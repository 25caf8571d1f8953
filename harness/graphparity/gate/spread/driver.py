"""`--ray`: the driver, which is the only module that imports Ray."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import ray

from graphparity.base.registry import MODEL_RUNNER
from graphparity.base.words import News
from graphparity.errors import CouldNotRun, first_line
from graphparity.gate.rows import GateRow
from graphparity.gate.spread.schedule import CPU, GPU, VISIBLE_GPUS, Ended, Need, PoolEvent, run_on_node
from graphparity.gate.task import Task

Resources = dict[str, float]
_Heard = News | list[GateRow] | CouldNotRun | None

_POLL_SECONDS = 1.0
_FETCH_SECONDS = 60.0
_RESOURCES = {
    GPU: "GPU",
    "xpu": "GPU",
    "mps": "GPU",
    "xla": "TPU",
}  # Ray names any other kind as torch does, in capitals
_LEAVES_GPUS_VISIBLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
_NEVER_SENT = [".git", ".venv", "venv", "__pycache__"]


@dataclass
class _Submitted:
    task: Task
    request: Resources
    stream: Any
    heard: float
    started: bool = False


class Driver(AbstractContextManager["Driver"]):
    def __init__(self, address: str, least_wait: float, silence: float) -> None:
        root = Path.cwd()
        # The nodes run this very release, whichever one they have installed.
        packages = [import_module(name.partition(".")[0]).__path__[0] for name in (__name__, MODEL_RUNNER)]
        environment = {"working_dir": str(root), "py_modules": packages, "excludes": _NEVER_SENT}
        try:
            ray.init(address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise CouldNotRun(_cause(error)) from None
        paths = (Path(entry).resolve() for entry in sys.path)
        self._folders = [str(path.relative_to(root)) for path in paths if path.is_relative_to(root)]
        # Counted once. Were a case cut down to the nodes that are left, a lost GPU would become a skip.
        self._first_nodes = _nodes()
        self._least_wait, self._silence = least_wait, silence
        self._submitted: dict[str, _Submitted] = {}
        self._heard = time.monotonic()  # from any case

    def __exit__(self, *exception: object) -> None:
        ray.shutdown()

    def start(self, task: Task, need: Need) -> list[str]:
        """Submit a task to Ray with the resources that it needs. Returns warnings."""
        resource = _RESOURCES.get(need.kind, need.kind.upper())
        most = int(max((node.get(resource, 0) for node in self._first_nodes), default=0))
        request: Resources = {resource: need.share_of(most)} if need.kind != CPU and most else {}
        cores = max((node.get("CPU", 0) for node in self._first_nodes if _fits(request, node)), default=0)
        # A case's share of the devices brings that share of the cores, which an engine and an oracle need.
        threads = max(need.threads, int(cores * request[resource] / most) if request else 0)
        request["CPU"] = min(threads, cores if request else max(1, cores))
        remote = ray.remote(
            num_cpus=request["CPU"],
            num_gpus=request.get("GPU", 0),
            resources={name: count for name, count in request.items() if name not in ("CPU", "GPU")},
            max_retries=0,  # the schedule retries, and says so in the result
            max_calls=0,  # a Ray worker never touches a device itself, so it can serve again
        )(_on_own_gpus)
        variables = {} if "GPU" in request else {VISIBLE_GPUS: ""}  # Ray would leave every GPU in sight
        stream = remote.remote(task, variables, self._folders, task.golden_bytes())
        self._submitted[task.name] = _Submitted(task, request, stream, time.monotonic())
        short = need.devices > most and not need.optional
        return [f"{task.name} needs {need.devices} {resource}, and no node has more than {most}"] * short

    def events(self) -> list[PoolEvent]:
        streams = [case.stream for case in self._submitted.values()]
        ray.wait(streams, timeout=_POLL_SECONDS, fetch_local=False)
        ready, _ = ray.wait(streams, num_returns=len(streams), timeout=0, fetch_local=False)
        now, nodes = time.monotonic(), _nodes()
        if ready:
            self._heard = now
        events: list[PoolEvent] = []
        for name, case in list(self._submitted.items()):
            if case.stream in ready:
                case.heard, case.started = now, True
                news = _receive(case.stream)
            elif news := self._overdue(case, now, nodes):
                ray.cancel(case.stream, force=True)
            if isinstance(news, list | CouldNotRun):
                del self._submitted[name]
                events.append(Ended(name, news))
            elif news:
                events.append(news)
        return events

    def _overdue(self, case: _Submitted, now: float, nodes: list[Resources]) -> _Heard:
        """The outcome of a case that Ray would wait on for ever: no node, silent, or not started."""
        patience = max(case.task.timeout, self._least_wait)
        wanted = " and ".join(f"{count:g} {name}" for name, count in case.request.items())
        if not any(_fits(case.request, node) for node in nodes):
            return case.task.not_run(CouldNotRun(f"no live node has {wanted}; add one to the cluster"))
        if case.started and now - case.heard > self._silence:
            return CouldNotRun(f"its Ray worker was silent for {self._silence:g} s")
        if not case.started and now - max(case.heard, self._heard) > patience:
            reason = f"the cluster had no {wanted} free for {patience:g} s; if it is busy, raise the timeout"
            return case.task.not_run(CouldNotRun(reason))
        return None


def _on_own_gpus(task: Task, variables: dict[str, str], *more: Any) -> Iterator[_Heard]:
    if os.environ.get(_LEAVES_GPUS_VISIBLE):
        variables = {VISIBLE_GPUS: ",".join(map(str, ray.get_gpu_ids())), **variables}
    yield from run_on_node(task, variables, *more)


def _receive(stream: Any) -> _Heard:
    try:
        news: _Heard = ray.get(next(stream), timeout=_FETCH_SECONDS)
    except StopIteration:
        return CouldNotRun("its Ray worker ended with no result")
    except ray.exceptions.RayError as error:
        return CouldNotRun(f"its Ray worker failed with {_cause(error)}")
    return news


def _cause(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):  # its own text begins with a traceback
        error = error.cause
    return first_line(error)


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _fits(request: Resources, node: Resources) -> bool:
    return all(node.get(name, 0) >= count for name, count in request.items())
