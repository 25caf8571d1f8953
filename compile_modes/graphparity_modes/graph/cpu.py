"""Capture on a CPU: record ATen calls once, and replay them over the same memory with no Python model code.

Like a CUDA graph, a recording knows addresses and not objects. So a host value is frozen, a tensor that is
re-created afterwards is not followed, and a tensor that outlives the capture is overwritten by each replay.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from graphparity_modes.graph.host_reads import CaptureError, HostRead, NumpyRead
from graphparity_modes.graph.tape import Tape
from graphparity_modes.machine import private
from graphparity_modes.machine.opaque import call_opaque
from graphparity_modes.triton_kernels.launches import intercept_launches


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
