"""Runs passes in turns, so that a layer which lies on the host comes to the device once for all of them.

Each pass has a thread, which stops before such a layer. Only one thread runs at a time, in a fixed order.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from graphparity.workers.serve import heartbeat
from graphparity_modes.machine.devices import HOST, as_current
from graphparity_modes.models.placement import spread_of

T = TypeVar("T")
_MOST_PASSES = 128  # each holds its hidden states meanwhile


def in_turns(model: Any, jobs: Sequence[Callable[[], T]]) -> list[T]:
    spread = spread_of(model)
    if not spread or HOST not in spread.homes.values():
        return [job() for job in jobs]
    if len(jobs) > _MOST_PASSES:
        return in_turns(model, jobs[:_MOST_PASSES]) + in_turns(model, jobs[_MOST_PASSES:])
    queue = deque(threading.Event() for _ in jobs)  # the first is running

    def give_way(*hook_arguments: Any) -> None:
        heartbeat()
        (own := queue[0]).clear()
        queue.rotate(-1)
        queue[0].set()
        own.wait()

    def run(job: Callable[[], T], turn: threading.Event) -> T:
        turn.wait()
        try:
            with torch.no_grad(), as_current(spread.device):
                return job()
        finally:
            queue.popleft()
            if queue:
                queue[0].set()

    with ExitStack() as undo:
        for layer in (layer for layer, home in spread.homes.items() if home == HOST):
            undo.enter_context(layer.register_forward_pre_hook(give_way, prepend=True))
        undo.callback(setattr, spread, "visitor", None)
        spread.visitor = {}
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(run, job, turn) for job, turn in zip(jobs, list(queue), strict=True)]
            queue[0].set()
        return [future.result() for future in futures]
