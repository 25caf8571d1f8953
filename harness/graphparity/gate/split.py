"""Assigns the gate's cases to shards. Each machine computes the same assignment from the same config."""

import hashlib
import heapq
import json
import subprocess
from collections.abc import Sequence

from graphparity.base import __version__
from graphparity.base.case import FULL_PRECISION
from graphparity.base.schema import to_data
from graphparity.config.op_entry import OpEntry
from graphparity.gate.shard import Origin, Shard
from graphparity.gate.task import Task

_DIGEST_LENGTH = 16


def plan_shard(index: int, count: int, tasks: Sequence[Task], skip_unavailable: bool) -> Shard:
    """Plan shard `index` of `count`. The current directory must be the project's folder."""
    config = [(to_data(task.entry), task.target is not None) for task in tasks]
    goldens = [_digest((task.golden_bytes() or b"").replace(b"\r\n", b"\n")) for task in tasks]
    digests = (_digest(json.dumps(data, sort_keys=True, default=str).encode()) for data in (config, goldens))
    origin = Origin(next(digests), next(digests), skip_unavailable, __version__, _commit())
    return Shard(index, count, origin, _deal(tasks, count))


def _deal(tasks: Sequence[Task], count: int) -> dict[str, int]:
    """Give each task, heaviest first, to the lightest shard. Round-robin would put all twins in one."""
    loads, owners = [(0, index) for index in range(1, count + 1)], {}
    for task in sorted(tasks, key=_runs, reverse=True):
        load, owners[task.name] = loads[0]
        heapq.heapreplace(loads, (load + _runs(task), owners[task.name]))
    return {task.name: owners[task.name] for task in tasks}


def _runs(task: Task) -> int:
    passes = 1 + (task.target is not None)
    if isinstance(task.entry, OpEntry):
        return passes
    case = task.entry.case
    return (1 + len(case.modes)) * (passes + (case.twin and case.dtype != FULL_PRECISION))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _commit() -> str | None:
    try:
        return subprocess.check_output(
            ["git", "rev-parse", "HEAD"], stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
