"""Every way in which devices differ. No other module asks which kind of accelerator it has."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from graphparity.errors import Unavailable, UsageError

HOST = torch.device("cpu")
_CUDA = "cuda"
_FLOAT8_CAPABILITY = (8, 9)
_SIGNS_OF_WAITING = (
    "synchronizing CUDA operation",
    "Cannot copy between CPU and",
    "not permitted when stream is capturing",
)


def require_device(name: str) -> None:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(
            f"unknown device {name!r}; use cpu, cuda, cuda:1 or another that torch names"
        ) from None
    if device.type == HOST.type:
        return
    backend = getattr(torch, device.type, None)
    if not (backend and backend.is_available() and (device.index or 0) < backend.device_count()):
        raise Unavailable(f"this machine has no {name} device that torch {torch.__version__} can use")


def try_device(name: str) -> None:
    """Raise if this process cannot use a device that a new one perhaps could."""
    if not name.startswith(_CUDA) or torch.backends.cuda.is_built():
        torch.ones(1, device=name).add(1).item()


def count_gpus() -> int:
    return torch.cuda.device_count()


def accelerator(must_be_present: bool) -> str | None:
    """The kind that this torch was built for. Asking only that much starts no driver."""
    device = torch.accelerator.current_accelerator(check_available=must_be_present)
    return device.type if device else None


def triton_device() -> str | None:
    """Where a Triton kernel runs uninterpreted, if anywhere."""
    return _CUDA if torch.cuda.is_available() else None


def backend_of(device: torch.device) -> Any:
    return torch.get_device_module(device)


def with_index(device: torch.device) -> torch.device:
    """As its tensors will name it."""
    return torch.empty(0, device=device).device


def make_current(device: torch.device) -> None:
    """Streams, graphs and Triton's launches go to the current device, wherever their tensors are."""
    if device.type != HOST.type and hasattr(backend := backend_of(device), "set_device"):
        backend.set_device(device.index or 0)


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == HOST.type else torch.accelerator.device_index(device.index)


def synchronize(device: torch.device) -> None:
    """Wait for the device, so that a kernel's failure surfaces and its writes to the host are complete."""
    if device.type != HOST.type:
        with as_current(device):
            backend_of(device).synchronize()


@cache
def has_float64(device: torch.device) -> bool:
    """It is tried, since some devices refuse float64 and others compute it in float32 without a word."""
    if device.type == HOST.type:
        return True

    def arithmetic(values: Tensor) -> Tensor:
        return (values @ values).rsqrt().softmax(-1).log().cumsum(-1).sort().values.cpu()

    values = torch.linspace(1, 2, 16, dtype=torch.float64, device=HOST).view(4, 4)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.allclose(arithmetic(values.to(device)), arithmetic(values), rtol=1e-12, atol=0)
    except (TypeError, RuntimeError):
        return False


def for_float64(device: torch.device) -> torch.device:
    return device if has_float64(device) else HOST


def in_float64(tensor: Tensor) -> Tensor:
    """On its own device, if that can hold it."""
    return tensor.to(for_float64(tensor.device)).double()


def hardware_name(device: torch.device) -> str:
    if device.type == HOST.type:
        return torch.backends.cpu.get_cpu_capability()
    return str(getattr(backend_of(device), "get_device_name", str)(device))


def runtime_version(device: torch.device) -> dict[str, Any]:
    return {_CUDA: torch.version.cuda} if device.type == _CUDA else {}


def reaches_pinned_memory(device: torch.device) -> bool:
    """Whether its kernels can read host memory, which must then be pinned."""
    return device.type == _CUDA


def has_compiler_graphs(device: torch.device) -> bool:
    """Whether torch.compile can make graphs of its own there."""
    return device.type == _CUDA


def multiplies_float8(device: torch.device) -> bool:
    return device.type == _CUDA and torch.cuda.get_device_capability(device) >= _FLOAT8_CAPABILITY


def capture_options(kind: str) -> dict[str, str]:
    """Other threads, such as NCCL's watchdog, may go on calling CUDA during a capture."""
    return {"capture_error_mode": "thread_local"} if kind == _CUDA else {}


@contextmanager
def refusing_to_wait(kind: str) -> Iterator[None]:
    """Make torch raise on a host sync before the driver does, whose error would spoil the process."""
    backend = getattr(torch, kind)
    if not hasattr(backend, "set_sync_debug_mode"):
        yield
        return
    before = backend.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        backend.set_sync_debug_mode("error")
    try:
        yield
    finally:
        backend.set_sync_debug_mode(before)


def is_refused_wait(error: RuntimeError) -> bool:
    return any(sign in str(error) for sign in _SIGNS_OF_WAITING)
