"""Capture with the device's own graph class, such as torch.cuda.CUDAGraph or torch.xpu.XPUGraph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch

from graphparity.base.errors import Unavailable, first_line
from graphparity_modes.graph.host_reads import HostRead
from graphparity_modes.machine.memory import without_collection

_WARM_UP_RUNS = 2
_SIGNS_OF_WAITING = ("synchronizing CUDA operation", "Cannot copy between CPU and CUDA")


class DeviceRecorder:
    def __init__(self, kind: str) -> None:
        self._backend: Any = getattr(torch, kind, None)
        self._class_name = f"{kind.upper()}Graph"
        self.name = f"torch.{kind}.{self._class_name}"
        if not (hasattr(self._backend, self._class_name) and hasattr(self._backend, "graph")):
            raise Unavailable(f"there is no graph recorder for {kind}: it has no {self.name}; use compile")
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        self._options = {"capture_error_mode": "thread_local"} if kind == "cuda" else {}
        self._guard = _refusing_to_wait if kind == "cuda" else nullcontext
        # Graphs share one pool, as in serving engines. That is safe because they never run at once,
        # and each output is copied out before the next replay.
        self._pool: Any = None

    @cached_property
    def _stream(self) -> Any:
        """The one side stream: cuBLAS keeps a workspace per stream, and pools reuse memory per stream."""
        return self._backend.Stream()

    def warm_up(self, call: Callable[[], Any]) -> None:
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            for _ in range(_WARM_UP_RUNS):
                call()
        self._backend.current_stream().wait_stream(self._stream)

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = getattr(self._backend, self._class_name)()
        capturing = self._backend.graph(graph, self._pool, self._stream, **self._options)
        try:
            # Collecting an older graph would destroy it, which CUDA forbids during a capture.
            # When a capture fails to end, torch leaves its stream the current one.
            with without_collection(), self._backend.stream(self._stream), capturing, self._guard():
                output = call()
        except RuntimeError as error:
            if "previous error during capture" in str(error) and error.__context__:
                raise error.__context__ from None
            raise
        self._pool = graph.pool()
        return output, graph.replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Make torch raise on a host sync before CUDA does, whose error would spoil the caller's process."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if any(sign in str(error) for sign in _SIGNS_OF_WAITING):
            raise HostRead(
                "it waits for the device (as .item() does, or a copy to or from the host) during capture: "
                f"{first_line(error)}"
            ) from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)
