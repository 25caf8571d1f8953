"""What each case needs to itself, the schedule that starts it, and its run in a job or on a node."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Protocol
from unittest import mock

from graphparity.base import registry
from graphparity.base.files import scratch_folder
from graphparity.base.words import News, Progress, within
from graphparity.config.matrix import Entry
from graphparity.config.project import OpEntry
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun
from graphparity.gate.rows import GateRow
from graphparity.gate.task import Task
from graphparity.mode import Mode
from graphparity.workers.serve import tell

CPU, GPU = "cpu", "cuda"
# ROCm reads both, and prefers the second.
VISIBLE_GPUS, VISIBLE_ROCM_GPUS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
THREADS = "OMP_NUM_THREADS"

_HEARTBEAT_SECONDS = 2.0


@dataclass(frozen=True)
class Demand:
    """The devices and the server that one mode uses."""

    devices: int = 1
    seeks_gpu: bool = False  # it takes a GPU if it sees one, whatever the case's device
    server: str = ""  # the already running server that it sends requests to


@dataclass(frozen=True)
class Need:
    kind: str = CPU  # of accelerator, as torch names it
    devices: int = 0
    optional: bool = False  # it names none, yet uses one that it sees
    pinned: bool = False  # it chooses its own, as with cuda:1, so none is safe to give to another case
    threads: int = 1
    # Another case's requests would change a server's batches, and the counters that are its evidence.
    servers: frozenset[str] = frozenset()

    def share_of(self, available: int) -> int:
        """How many devices it gets. If too few exist, all; its preflight then says which modes lack one."""
        return available if self.pinned else min(self.devices, available)


_demand_of: Callable[[Mode], Demand] = registry.MODE_DEMAND


def need_of(entry: Entry | OpEntry) -> Need:
    if isinstance(entry, OpEntry):
        names = (entry.options.device, entry.options.reference_device)
        return _need(filter(None, names), [Demand(seeks_gpu=names[0] is None)], [entry.env])
    case, modes = entry.case, (entry.case.reference, *entry.case.modes)
    environments = [case.env, *(engine.env for engine in map(engine_of, modes) if engine)]
    return _need([case.device], [_demand_of(mode) for mode in modes], environments)


def _need(
    names: Iterable[str], demands: list[Demand], environments: Sequence[Mapping[str, str | None]]
) -> Need:
    servers = frozenset(demand.server for demand in demands if demand.server)
    threads = thread_count(environments[0].get(THREADS)) or 1
    named = [name for name in names if name.partition(":")[0] != CPU]
    devices = max((demand.devices for demand in demands if named or demand.seeks_gpu), default=0)
    if not named and not devices:
        return Need(threads=threads, servers=servers)
    chosen = (env.get(name, "") != "" for env in environments for name in (VISIBLE_GPUS, VISIBLE_ROCM_GPUS))
    pinned = any(":" in name for name in named) or any(chosen)
    kind = named[0].partition(":")[0] if named else GPU
    return Need(kind, max(1, devices), not named, pinned, threads, servers)


def thread_count(text: str | None) -> int | None:
    """Parse OMP_NUM_THREADS, which may be a list with the outermost level first."""
    first = (text or "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else None


@dataclass(frozen=True)
class Ended:
    name: str
    outcome: list[GateRow] | CouldNotRun  # the latter if the process that held the case was lost


PoolEvent = News | Ended


class Pool(Protocol):
    def start(self, task: Task, need: Need) -> bool:
        """Start a task, or return False if there is no room for it yet. An idle pool takes any task."""

    def events(self) -> list[PoolEvent]:
        """Waits for news of the started tasks. Each of them ends exactly once."""


def run_spread(
    tasks: Sequence[Task],
    needs: dict[str, Need],
    pool: Pool,
    at_once: int,
    show: Callable[[], AbstractContextManager[Progress]],
) -> Iterator[list[GateRow]]:
    """Yield each task's rows in order. A lost task is retried once; its own results, even a crash, stand."""
    waiting = {task.name: task for task in tasks}
    running: dict[str, Task] = {}
    losses: dict[str, CouldNotRun] = {}
    finished: dict[str, list[GateRow]] = {}

    def start_what_fits() -> None:
        for name, task in list(waiting.items()):
            if len(running) >= at_once:
                return
            clashes = any(needs[name].servers & needs[other].servers for other in running)
            if not clashes and pool.start(task, needs[name]):
                running[name] = waiting.pop(name)

    def settle(name: str, outcome: list[GateRow] | CouldNotRun, progress: Progress) -> None:
        task = running.pop(name)
        if not isinstance(outcome, CouldNotRun):
            finished[name] = _after_loss(outcome, losses[name]) if name in losses else outcome
        elif name in losses:
            finished[name] = task.not_run(CouldNotRun(f"the case was lost twice: {outcome}", outcome.output))
        else:
            losses[name], waiting[name] = outcome, task
            progress(News(f"{outcome}; running it again", side=name))

    for task in tasks:
        with show() as progress:
            while task.name not in finished:
                start_what_fits()
                for event in pool.events():
                    if isinstance(event, Ended):
                        settle(event.name, event.outcome, progress)
                    else:
                        progress(event)
        yield finished.pop(task.name)


def _after_loss(rows: list[GateRow], loss: CouldNotRun) -> list[GateRow]:
    note = f"this is the case's second run; in its first, {loss}"
    return [replace(row, remark="; ".join(filter(None, (row.remark, note)))) for row in rows]


def run_in_job(task: Task, variables: Mapping[str, str]) -> list[GateRow]:
    return _run(task, variables, tell)


def run_on_node(
    task: Task, variables: Mapping[str, str], folders: Sequence[str], golden: bytes | None
) -> Iterator[News | list[GateRow] | None]:
    """Run a task on a Ray node. Yields progress, or None as a heartbeat, and the rows last."""
    ours = [str(Path(folder).absolute()) for folder in folders]
    sys.path[:] = dict.fromkeys([*ours, *sys.path])  # ahead of any copy that the node has installed
    news: SimpleQueue[News | None] = SimpleQueue()
    with scratch_folder() as scratch, ThreadPoolExecutor(1) as thread:
        if task.target and task.golden_bytes() != golden:  # git ignores it, or it lies outside the project
            copy = Path(scratch, task.target.path.name)
            if golden is not None:
                copy.write_bytes(golden)
            task = replace(task, target=replace(task.target, path=copy))
        rows = thread.submit(_run, task, variables, news.put)
        rows.add_done_callback(lambda _: news.put(None))
        yield None
        while not (rows.done() and news.empty()):
            try:
                yield news.get(timeout=_HEARTBEAT_SECONDS)
            except Empty:
                yield None
        yield rows.result()


def _run(task: Task, variables: Mapping[str, str], progress: Progress) -> list[GateRow]:
    """Run a task with `variables` in os.environ. In the case's `env` they would alter reports and goldens."""
    with mock.patch.dict(os.environ, variables):
        return task.run(within(task.name, progress))
