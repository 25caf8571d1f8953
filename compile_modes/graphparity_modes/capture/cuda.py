"""Capture with torch.cuda.CUDAGraph."""

from collections.abc import Callable
from typing import Any

import torch

_WARM_UP_RUNS = 2


class CudaRecorder:
    name = "torch.cuda.CUDAGraph"

    def __init__(self) -> None:
        # Graphs share one pool, as in serving engines. That is safe because they never run at once,
        # and each output is copied out before the next replay.
        self._pool: Any = None

    def warm_up(self, call: Callable[[], Any]) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                call()
        torch.cuda.current_stream().wait_stream(side)

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            output = call()
        self._pool = graph.pool()
        return output, graph.replay
