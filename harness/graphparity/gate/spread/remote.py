"""Runs a task in a process that the gate does not own: a job, or a Ray worker."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from unittest import mock

from graphparity.gate.rows import Row
from graphparity.gate.task import Task
from graphparity.workers import serve
from graphparity.workers.worker import Progress

_HEARTBEAT_SECONDS = 2.0


def run_in_job(task: Task, variables: Mapping[str, str]) -> list[Row]:
    channel = threading.Lock()

    def progress(message: str) -> None:
        with channel:
            serve.progress(message)

    return _run(task, variables, progress)


def run_on_node(
    task: Task, variables: Mapping[str, str], folders: Sequence[str], golden: bytes | None
) -> Iterator[str | list[Row]]:
    """Run a task on a Ray node. Yields progress, or an empty string as a heartbeat, and the rows last."""
    ours = [str(Path(folder).absolute()) for folder in folders]
    sys.path[:] = dict.fromkeys([*ours, *sys.path])  # ahead of any copy that the node has installed
    news: SimpleQueue[str | None] = SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="graphparity-") as scratch, ThreadPoolExecutor(1) as thread:
        if task.target and task.golden_bytes() != golden:  # git ignores it, or it lies outside the project
            copy = Path(scratch, task.target.path.name)
            if golden is not None:
                copy.write_bytes(golden)
            task = replace(task, target=replace(task.target, path=copy))
        rows = thread.submit(_run, task, variables, news.put)
        rows.add_done_callback(lambda _: news.put(None))
        message: str | None = ""
        while message is not None:
            yield message
            try:
                message = news.get(timeout=_HEARTBEAT_SECONDS)
            except Empty:
                message = ""
        yield rows.result()


def _run(task: Task, variables: Mapping[str, str], progress: Progress) -> list[Row]:
    """Run a task with `variables` in os.environ. In the case's `env` they would alter reports and goldens."""
    with mock.patch.dict(os.environ, variables):
        return task.run(lambda message: progress(f"{task.name}: {message}"))
