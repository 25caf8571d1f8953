"""`--jobs`: processes on this machine, each with its own GPUs and its share of the threads."""

import math
import os
import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from queue import SimpleQueue

from graphparity.base import registry
from graphparity.base.words import News, plural
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.gate.rows import GateRow
from graphparity.gate.spread.schedule import (
    CPU,
    GPU,
    THREADS,
    VISIBLE_GPUS,
    VISIBLE_ROCM_GPUS,
    Ended,
    Need,
    PoolEvent,
    run_in_job,
    thread_count,
)
from graphparity.gate.task import Task
from graphparity.workers.concurrency import core_count
from graphparity.workers.worker import Worker

_count_gpus: Callable[[], int] = registry.GPU_COUNT
_COUNTING_SECONDS = 300.0
_MKL_THREADS = "MKL_NUM_THREADS"  # where it is set, torch prefers it


@dataclass(frozen=True)
class _Assignment:
    job: Worker
    kind: str
    gpus: list[str]


class Jobs(AbstractContextManager["Jobs"]):
    """A pool of local jobs. Each is a worker, so it and its children end however the gate ends."""

    def __init__(self, count: int, needs: Collection[Need], warn: Callable[[str], None]) -> None:
        self._variable = VISIBLE_ROCM_GPUS if os.environ.get(VISIBLE_ROCM_GPUS) else VISIBLE_GPUS
        on_gpu = [need for need in needs if need.kind == GPU]
        self._gpus = _gpu_ids(self._variable) if on_gpu else []
        if 0 < (found := len(self._gpus)) < count:
            shortage = f"--jobs {count} needs a GPU for each job, and torch sees {found}"
            if not all(need.optional for need in on_gpu):
                raise UsageError(f"{shortage}; use --jobs {found}, or list more in {self._variable}")
            warn(f"{shortage}, so the engines and ops that may use one take turns")
        if self._gpus and any(need.pinned for need in on_gpu):
            warn(f"a case that chooses its own GPU, as with {GPU}:0, runs while no other case has one")
        for kind in sorted({need.kind for need in needs} - {CPU, GPU}):
            warn(f"--jobs cannot divide {kind} devices, so the cases that use them take turns")
        if (busy := max(1, min(count, len(needs)))) > (cores := core_count()):
            warn(f"{busy} jobs share {plural(cores, 'core')}; fewer may be faster")
        self._threads = {
            name: str(max(1, (thread_count(os.environ.get(name)) or cores) // busy))
            for name in (THREADS, *os.environ.keys() & {_MKL_THREADS})
        }
        self._idle: list[Worker] = []
        self._assigned: dict[str, _Assignment] = {}
        self._events: SimpleQueue[PoolEvent] = SimpleQueue()

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as stack:
            for job in (*self._idle, *(each.job for each in self._assigned.values())):
                stack.push(job)

    def start(self, task: Task, need: Need) -> bool:
        assigned = self._assigned.values()
        free = [gpu for gpu in self._gpus if not any(gpu in each.gpus for each in assigned)]
        wanted = need.share_of(len(self._gpus)) if need.kind == GPU else 0
        undivided = need.kind not in (CPU, GPU) and any(each.kind == need.kind for each in assigned)
        if undivided or wanted > len(free):
            return False
        job = self._idle.pop() if self._idle else self._new_job()
        self._assigned[task.name] = _Assignment(job, need.kind, free[:wanted])
        variables = self._threads | ({self._variable: ",".join(free[:wanted])} if wanted else {})
        threading.Thread(target=self._attend, args=(job, task, variables), daemon=True).start()
        return True

    def events(self) -> list[PoolEvent]:
        if not isinstance(event := self._events.get(), Ended):
            return [event]
        job = self._assigned.pop(event.name).job
        if isinstance(event.outcome, CouldNotRun):
            job.__exit__()
        else:
            self._idle.append(job)
        return [event]

    def _new_job(self) -> Worker:
        def progress(news: News) -> None:
            self._events.put(replace(news, side=news.side.removeprefix("its job: ")))

        # Its own workers have the case's timeout, so the job needs none.
        return Worker("its job", timeout=math.inf, preload=False, progress=progress)

    def _attend(self, job: Worker, task: Task, variables: dict[str, str]) -> None:
        outcome: list[GateRow] | CouldNotRun
        try:
            outcome = job.call(run_in_job, task, variables)
        except CouldNotRun as failure:
            outcome = failure
        except Exception as error:  # or the gate would wait for this case for ever
            outcome = CouldNotRun(f"its job raised {first_line(error)}")
        self._events.put(Ended(task.name, outcome))


def visible_gpus() -> int:
    with Worker("the count of GPUs", timeout=_COUNTING_SECONDS, device=GPU) as worker:
        return worker.call(_count_gpus)


def _gpu_ids(variable: str) -> list[str]:
    """The usable GPU ids. torch counts them, as the driver stops at the first bad entry of `variable`."""
    count, inherited = visible_gpus(), os.environ.get(variable)
    ids = map(str, range(count)) if inherited is None else map(str.strip, inherited.split(",")[:count])
    return list(dict.fromkeys(ids))
