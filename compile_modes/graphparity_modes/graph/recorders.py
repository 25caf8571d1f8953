"""Records a step and replays it: with the device's own graph class, or on a CPU from a tape of ATen calls.

Like a CUDA graph, a tape knows addresses and not objects. So a host value is frozen, a tensor that is re-
created afterwards is not followed, and a tensor that outlives the capture is overwritten by each replay.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol
from unittest import mock

import torch

from graphparity.errors import Unavailable, first_line
from graphparity_modes.graph.tape import CaptureError, HostRead, NumpyRead, Tape
from graphparity_modes.machine import devices, private
from graphparity_modes.machine.memory import without_collection
from graphparity_modes.machine.storage import call_opaque
from graphparity_modes.triton_kernels.launches import intercept_launches

_WARM_UP_RUNS = 2


class CpuRecorder:
    name = "ATen replay"

    def __init__(self, host_tensors: Sequence[torch.Tensor] = ()) -> None:
        self._host_tensors = host_tensors

    def warm_up(self, call: Callable[[], Any]) -> None:
        with intercept_launches():
            call()

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        tape = Tape(self._host_tensors)
        with (
            # Libraries ask torch whether a capture is on, and then avoid reading values on the host.
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
            _watching(tape, "tolist", HostRead),
            _watching(tape, "numpy", NumpyRead),
            _one_hot_as_a_kernel(),
            private.inductor_calls_through(call_opaque),
            intercept_launches(),
            tape,
        ):
            output = call()
        calls = tape.finish()
        if not calls:
            raise CaptureError("nothing was captured: the function made no tensor call")

        def replay() -> None:
            for recorded in calls:
                recorded.replay()

        return output, replay


def _one_hot_as_a_kernel() -> AbstractContextManager[Any]:
    """Record one_hot as one opaque call: on a CPU alone, it reads its indices on the host to check them."""
    original = torch.nn.functional.one_hot

    def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Any:
        return original(tensor) if num_classes < 0 else call_opaque(original, tensor, num_classes)

    return mock.patch.object(torch.nn.functional, "one_hot", one_hot)


def _watching(tape: Tape, method: str, refusal: type[HostRead]) -> AbstractContextManager[Any]:
    """Patch a Tensor method that bypasses the dispatcher, so that the tape sees its host read."""
    original = getattr(torch.Tensor, method)

    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tape in private.active_dispatch_modes():  # not from inside a kernel
            tape.read_on_host(
                [tensor], refusal(f".{method}() reads a tensor's values on the host during capture")
            )
        return original(tensor, *args, **kwargs)

    return mock.patch.object(torch.Tensor, method, read)


class DeviceRecorder:
    def __init__(self, kind: str, generators: Sequence[torch.Generator] = ()) -> None:
        self._kind, self._generators = kind, generators
        self._backend: Any = getattr(torch, kind, None)
        self._class_name = f"{kind.upper()}Graph"
        self.name = f"torch.{kind}.{self._class_name}"
        if not (hasattr(self._backend, self._class_name) and hasattr(self._backend, "graph")):
            raise Unavailable(f"there is no graph recorder for {kind}: it has no {self.name}; use compile")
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
        for generator in self._generators if hasattr(graph, "register_generator_state") else ():
            graph.register_generator_state(generator)
        capturing = self._backend.graph(
            graph, self._pool, self._stream, **devices.capture_options(self._kind)
        )
        try:
            # Collecting an older graph would destroy it, which CUDA forbids during a capture.
            # When a capture fails to end, torch leaves its stream the current one.
            with (
                without_collection(),
                self._backend.stream(self._stream),
                capturing,
                _refusing_to_wait(self._kind),
            ):
                output = call()
        except RuntimeError as error:
            if "previous error during capture" in str(error) and error.__context__:
                raise error.__context__ from None
            raise
        self._pool = graph.pool()
        return output, graph.replay


@contextmanager
def _refusing_to_wait(kind: str) -> Iterator[None]:
    try:
        with devices.refusing_to_wait(kind):
            yield
    except RuntimeError as error:
        if devices.is_refused_wait(error):
            raise HostRead(
                "it waits for the device (as .item() does, or a copy to or from the host) during capture: "
                f"{first_line(error)}"
            ) from error
        raise


class Recorder(Protocol):
    name: str

    def warm_up(self, call: Callable[[], Any]) -> None:
        """Run the call, so that whatever compiles or initialises lazily does so outside the capture."""

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Record the call. Returns its output, and a function that replays into that same output."""


def recorder_for(
    device: str | torch.device,
    host_tensors: Sequence[torch.Tensor] = (),
    generators: Sequence[torch.Generator] = (),
) -> Recorder:
    """The device's recorder. `host_tensors` tells the CPU's which tensors a GPU run keeps on the host."""
    kind = torch.device(device).type
    return (
        CpuRecorder(host_tensors)
        if kind == "cpu"
        else DeviceRecorder(kind, [x for x in generators if x.device.type == kind])
    )
