"""The process group: joining it, and what a rank asks of it. Outside one, a process is the only rank."""

import os
import sys
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from graphparity.errors import Unavailable
from graphparity_modes.machine.devices import make_current

T = TypeVar("T")


def require_ranks(device_name: str, size: int) -> None:
    device = torch.device(device_name)
    if not dist.is_available():
        raise Unavailable("this build of torch has no torch.distributed; install one that has")
    if device.type != "cpu":
        found = getattr(torch, device.type).device_count() - (device.index or 0)
        if found < size:
            raise Unavailable(
                f"{size} ranks need a {device.type} device each, and there are {found}; "
                "use fewer ranks, or --device cpu"
            )


def join(rendezvous: str, rank: int, size: int, device_name: str, timeout: float) -> None:
    """Join the process group. Ranks meet through a file, and listen only on the loopback interface."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    device = torch.device(device_name)
    if device.type == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    else:
        make_current(torch.device(device.type, (device.index or 0) + rank))
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.FileStore(rendezvous, size),  # type: ignore[attr-defined,unused-ignore]
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_joined() else 0


def own_device(name: str) -> torch.device:
    """This rank's device. Ranks take consecutive devices, from the one that was named."""
    device = torch.device(name)
    if device.type == "cpu" or not is_joined():
        return device
    return torch.device(device.type, (device.index or 0) + rank())


@cache
def first_ranks(count: int) -> Any:
    return dist.group.WORLD if count == dist.get_world_size() else dist.new_group(list(range(count)))


def from_first_rank(value: T) -> T:
    held = [value]
    if is_joined():
        dist.broadcast_object_list(held, src=0)
    return held[0]


def from_every_rank(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
