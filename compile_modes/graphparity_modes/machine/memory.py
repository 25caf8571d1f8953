"""How much memory a device has free, and a way to pause Python's garbage collector."""

import gc
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# By the controller that /proc/self/cgroup names: its folder, the file with its limit, and the figure in
# memory.stat for what it cannot give back.
_CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}
_IDLE = 0.9  # of its memory is free
_PROCESS_LIMITS = {resource.RLIMIT_DATA: "VmData", resource.RLIMIT_AS: "VmSize"}


def free_bytes(device: torch.device) -> int | None:
    """The device's free memory, or None if it does not report any."""
    if device.type == "cpu":
        return free_host_bytes(Path("/"))
    backend = getattr(torch, device.type)
    if not hasattr(backend, "mem_get_info"):
        return None
    backend.empty_cache()  # the driver counts the blocks that torch has cached as used
    return int(backend.mem_get_info(device)[0])


def idle_neighbours(device: torch.device) -> Iterator[tuple[torch.device, int]]:
    """The other devices of its kind that nobody uses, with their free memory. Asking one wakes it."""
    backend = getattr(torch, device.type)
    for other in (torch.device(device.type, at) for at in range(backend.device_count())):
        if other.index != (device.index or 0):
            free, total = backend.mem_get_info(other)
            if free >= _IDLE * total:
                yield other, free


def free_host_bytes(root: Path) -> int | None:
    """Free host memory within cgroup and process limits, which /proc/meminfo does not show."""
    available = _number(root / "proc/meminfo", r"MemAvailable:\s+(\d+)")
    if available is None:
        return None
    return max(0, min([available * 1024, *_left_in_cgroups(root), *_left_to_process(root)]))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for controllers, own in re.findall(r"^\d+:([^:]*):/(.*)$", _text(root / "proc/self/cgroup"), re.M):
        for controller in _CGROUPS.keys() & controllers.split(","):
            mount, limit_file, held = _CGROUPS[controller]
            for group in (Path(own), *Path(own).parents):
                folder = root / "sys/fs/cgroup" / mount / group
                if (limit := _number(folder / limit_file, r"(\d+)")) is not None:
                    yield limit - (_number(folder / "memory.stat", rf"\b{held} (\d+)") or 0)


def _left_to_process(root: Path) -> Iterator[int]:
    for kind, figure in _PROCESS_LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - 1024 * (_number(root / "proc/self/status", rf"{figure}:\s+(\d+)") or 0)


def _number(path: Path, pattern: str) -> int | None:
    found = re.search(pattern, _text(path))
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause Python's garbage collector."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
