"""How much memory a device has left."""

import re
from pathlib import Path

import torch


def free_bytes(device: torch.device) -> int | None:
    """None where the device does not say."""
    if device.type != "cpu":
        backend = getattr(torch, device.type)
        return int(backend.mem_get_info(device)[0]) if hasattr(backend, "mem_get_info") else None
    available = _number("/proc/meminfo", r"MemAvailable:\s+(\d+)")
    if available is None:
        return None
    # A container sees its host's memory in /proc, and its own limit only here.
    limit = _number("/sys/fs/cgroup/memory.max", r"(\d+)")
    used = _number("/sys/fs/cgroup/memory.stat", r"\banon (\d+)") or 0
    return available * 1024 if limit is None else min(available * 1024, limit - used)


def _number(path: str, pattern: str) -> int | None:
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return int(found[1]) if found else None
