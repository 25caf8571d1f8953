"""The private torch APIs behind tensor parallelism and export."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def collectives_so_far() -> int:
    """The group's own count, which also sees those that compiled code makes."""
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group())


def save_aot_package(program: torch.export.ExportedProgram, path: str) -> None:
    import torch._inductor

    torch._inductor.aoti_compile_and_package(program, package_path=path)


def load_aot_package(path: str) -> Callable[..., Any]:
    import torch._inductor

    return torch._inductor.aoti_load_package(path)
