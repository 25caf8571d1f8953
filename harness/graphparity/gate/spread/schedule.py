"""Starts each case when there is room for it, and gives their rows back in the config's order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from graphparity.base.errors import CouldNotRun
from graphparity.gate.rows import Row
from graphparity.gate.spread.need import Need
from graphparity.gate.task import Task
from graphparity.workers.worker import Progress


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
