"""What is recorded of Triton launches, and how they fail. It can be imported without Triton."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from graphparity.errors import CouldNotRun
from graphparity_modes.machine import private
from graphparity_modes.machine.storage import tensors_in

# What kernels are compiled for when there is no GPU: it has float8 and tensor descriptors.
GPU_CAPABILITY = 90
GPU_TARGET = f"sm_{GPU_CAPABILITY}"


class WantsGpu(BaseException):
    """A kernel got CPU tensors though there is a GPU. A BaseException, so that no launcher swallows it."""


class OutOfBounds(RuntimeError):
    def __init__(self, message: str, writes: bool, storage: torch.UntypedStorage) -> None:
        super().__init__(message)
        self.writes, self.storage = writes, storage


class Uninterpretable(CouldNotRun):
    """The interpreter failed, which says nothing of how the kernel runs on a GPU."""


@dataclass
class LaunchLog:
    """What an op check wants done at each launch, and what came of it."""

    gpu_compile: bool = False
    prefer_gpu: bool = False
    count: int = 0
    finished: int = 0  # those of them that had work to do, and raised nothing
    kernels: dict[str, str] = field(default_factory=dict)  # by name: what ran it
    compiled: set[str] = field(default_factory=set)
    compile_errors: dict[str, str] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    # By autotuned kernel: the configs that its pruning left. Only an op check tries more than the first.
    configs: dict[str, list[Any]] = field(default_factory=dict)
    tries_configs: bool = False
    chosen: tuple[str, Any] | None = None  # a kernel, and the config that it is to run
    tried: dict[tuple[str, str], None] = field(default_factory=dict)  # kernels and configs, in order
    failure: Exception | None = None  # kept here, since a launcher may catch it
    casts: list[str] = field(default_factory=list)  # half-precision dtypes to which interpreted kernels round


running_log: ContextVar[LaunchLog | None] = ContextVar("launch_log", default=None)


def describe_config(config: Any) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def kernel_tensors(arguments: Any) -> list[torch.Tensor]:
    """The tensors in a launch's arguments, also those inside descriptors and reinterpreted tensors."""
    return tensors_in([getattr(leaf, "base", leaf) for leaf in private.flatten(arguments)[0]])


def is_interpreted(kernel: Any) -> bool:
    """Whether the kernel was defined under TRITON_INTERPRET=1."""
    return type(kernel).__name__ == "InterpretedFunction"
