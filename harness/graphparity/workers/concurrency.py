"""Runs several sides at once, where cores and memory allow it."""

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from math import isqrt
from typing import TypeVar

from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.errors import UsageError
from graphparity.mode import Stage
from graphparity.runner import Facts
from graphparity.workers.worker import cancellation

T = TypeVar("T")

AT_ONCE_VARIABLE = "GRAPHPARITY_AT_ONCE"
# The largest side is an oracle, with a float32 model and its float64 copy: 12 bytes a weight. A position's
# keys and values take about the square root of the weight count, times 4 (SmolLM2) to 13 (Llama 2 7B).
_BYTES_PER_WEIGHT = 16
_BYTES_PER_SIDE = 2 * 2**30  # for a compiler


def sides_at_once(case: Case, facts: Facts, workload: Workload) -> int:
    """How many sides may run together. `facts` are the reference's."""
    allowed = allowed_at_once(threads := facts.provenance.get("threads", 1))
    # An engine or a group of ranks takes the whole machine, and a GPU's kernels claim memory unforeseen.
    greedy = any(mode.at(Stage.ENGINE) or mode.at(Stage.LAUNCH) for mode in (case.reference, *case.modes))
    if greedy or case.device != "cpu" or facts.free_memory is None:
        return 1
    positions = max(len(b.rows) * max(r.positions for r in b.requests) for b in workload.batches)
    each = _BYTES_PER_SIDE + _BYTES_PER_WEIGHT * (facts.weight_count + positions * isqrt(facts.weight_count))
    return max(1, min(own_share(facts.free_memory, threads) // each, allowed))


def allowed_at_once(threads: int) -> int:
    """The most sides at once: GRAPHPARITY_AT_ONCE, or torch's thread count, so that a cap on it holds."""
    asked = os.environ.get(AT_ONCE_VARIABLE, "")
    if asked and not (asked.isdecimal() and int(asked)):
        raise UsageError(f"{AT_ONCE_VARIABLE} must be a whole number above 0, not {asked!r}")
    return int(asked or threads)


def own_share(free_bytes: int, threads: int) -> int:
    """This process's share of the free memory, split among pytest workers or jobs (cores / threads)."""
    testers = os.environ.get("PYTEST_XDIST_WORKER_COUNT", "")
    jobs = core_count() // threads if "OMP_NUM_THREADS" in os.environ else 1
    return free_bytes // max(1, jobs, int(testers) if testers.isdecimal() else 1)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def side_by_side(jobs: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Run the jobs on `at_once` threads, in order. An error in one, or Ctrl-C, stops the workers of all."""
    if at_once == 1 or len(jobs) < 2:
        return [job() for job in jobs]
    ours, theirs = socket.socketpair()
    with theirs, ThreadPoolExecutor(at_once, initializer=cancellation.set, initargs=(theirs,)) as pool, ours:
        futures = [pool.submit(job) for job in jobs]
        try:
            for finished in wait(futures, return_when=FIRST_EXCEPTION).done:
                finished.result()
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
