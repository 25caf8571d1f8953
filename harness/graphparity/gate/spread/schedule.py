"""What each case needs to itself, and the schedule that starts it when there is room."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from graphparity.base import registry
from graphparity.base.engine import engine_of
from graphparity.base.errors import CouldNotRun
from graphparity.base.mode import Mode
from graphparity.config.matrix import Entry
from graphparity.config.op_entry import OpEntry
from graphparity.gate.rows import Row
from graphparity.gate.task import Task
from graphparity.workers.worker import Progress

CPU, GPU = "cpu", "cuda"
# ROCm reads both, and prefers the second.
VISIBLE_GPUS, VISIBLE_ROCM_GPUS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
THREADS = "OMP_NUM_THREADS"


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
    outcome: list[Row] | CouldNotRun  # the latter if the process that held the case was lost


Event = str | Ended  # text is progress


class Pool(Protocol):
    def start(self, task: Task, need: Need) -> bool:
        """Start a task, or return False if there is no room for it yet. An idle pool takes any task."""

    def events(self) -> list[Event]:
        """Waits for news of the started tasks. Each of them ends exactly once."""


def run_spread(
    tasks: Sequence[Task],
    needs: dict[str, Need],
    pool: Pool,
    at_once: int,
    show: Callable[[], AbstractContextManager[Progress]],
) -> Iterator[list[Row]]:
    """Yield each task's rows in order. A lost task is retried once; its own results, even a crash, stand."""
    waiting = {task.name: task for task in tasks}
    running: dict[str, Task] = {}
    losses: dict[str, CouldNotRun] = {}
    finished: dict[str, list[Row]] = {}

    def start_what_fits() -> None:
        for name, task in list(waiting.items()):
            if len(running) >= at_once:
                return
            clashes = any(needs[name].servers & needs[other].servers for other in running)
            if not clashes and pool.start(task, needs[name]):
                running[name] = waiting.pop(name)

    def settle(name: str, outcome: list[Row] | CouldNotRun, progress: Progress) -> None:
        task = running.pop(name)
        if not isinstance(outcome, CouldNotRun):
            finished[name] = _after_loss(outcome, losses[name]) if name in losses else outcome
        elif name in losses:
            finished[name] = task.not_run(CouldNotRun(f"the case was lost twice: {outcome}", outcome.output))
        else:
            losses[name], waiting[name] = outcome, task
            progress(f"{name}: {outcome}; running it again")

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


def _after_loss(rows: list[Row], loss: CouldNotRun) -> list[Row]:
    note = f"this is the case's second run; in its first, {loss}"
    return [replace(row, check=replace(row.check, notes=(*row.check.notes, note))) for row in rows]
