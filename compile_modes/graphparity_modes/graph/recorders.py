"""Which recorder a device has."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from graphparity_modes.graph.cpu import CpuRecorder
from graphparity_modes.graph.device import DeviceRecorder


class Recorder(Protocol):
    name: str

    def warm_up(self, call: Callable[[], Any]) -> None:
        """Run the call, so that whatever compiles or initialises lazily does so outside the capture."""

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Record the call. Returns its output, and a function that replays into that same output."""


def recorder_for(device: str | torch.device, host_tensors: Sequence[torch.Tensor] = ()) -> Recorder:
    """The device's recorder. `host_tensors` tells the CPU's which tensors a GPU run keeps on the host."""
    kind = torch.device(device).type
    return CpuRecorder(host_tensors) if kind == "cpu" else DeviceRecorder(kind)
