"""Work on spare cores while the candidate compiles: Inductor's one-time preparation, and the next graphs.

When Inductor's cache misses, the candidate forks. Each fork runs the graphs before its own uncompiled,
compiles that one into Inductor's cache, and ends. The candidate still traces and runs everything itself, and
finds the graph by Inductor's own key. A fork that fails or guesses wrong costs only time.
"""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from graphparity.flow.own_code import names_own_code
from graphparity.mode import Stage
from graphparity.runner import RunSpec
from graphparity.workers import serve
from graphparity.workers.concurrency import allowed_at_once, own_share
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private
from graphparity_modes.machine.forks import stop_openmp_threads
from graphparity_modes.machine.memory import free_bytes

_MOST_HELPERS = 3  # the default workload has 6 graphs, and each helper traces all that come before its own
_BYTES_PER_HELPER = 2 * 2**30
_PATIENCE = 2  # times as long as the candidate's own last graph took
_SEARCH_SECONDS = 60  # there may be no next graph, and then a helper only takes a core

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]


class WarmUp:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._thread: threading.Thread | None = None

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Warm up Inductor during the first call: in a thread, or a fork if an empty cache makes it slow."""
        wanted, self._wanted = self._wanted, False
        parent, process = os.getpid(), None
        if wanted and private.has_compiled_before():
            self._thread = threading.Thread(target=_quietly, args=(private.machine_survey(),))
            self._thread.start()
        elif wanted and (process := fork_quietly()) == 0:
            try:
                private.ready_cpp_compiler()
            finally:
                os._exit(0)
        try:
            yield
        finally:  # even after an error: a killed compiler leaves half a file, which Inductor would trust
            self.before_inductor()
            if process and os.getpid() == parent:  # a compile-ahead helper comes through here too
                os.waitpid(process, 0)

    def before_inductor(self) -> None:
        """Join the warm-up thread: Inductor locks its files against processes, but is not thread-safe."""
        if self._thread:
            self._thread.join()


def _quietly(work: Callable[[], None]) -> None:
    with suppress(Exception):  # Inductor meets the same error, and can report it
        work()


def has_spare_core(site: Site) -> bool:
    possible = site.spec and _may_fork(site.spec) and site.device.type == "cpu" and sys.platform == "linux"
    return bool(possible) and allowed_at_once(torch.get_num_threads()) > 1


def _may_fork(spec: RunSpec) -> bool:
    """Whether forking is safe. A fork reruns steps, which could repeat user code or an engine's loop."""
    stages = (Stage.STEP, Stage.CAPTURE, Stage.LOOP, Stage.SCHEDULE)
    return all(part.stage in stages for part in spec.mode.parts) and not names_own_code(spec.case, spec.mode)


def fork_quietly() -> int | None:
    """Fork with the child's output silenced. Returns as os.fork does, or None if the fork fails."""
    try:
        process = os.fork()
    except OSError:
        return None
    if process == 0:
        serve.detach()
        private.forget_compile_threads()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):  # the worker's output is shown when it fails, and a fork's would mislead
            os.dup2(nowhere, stream)
    return process


class _Forked(BaseException):
    """Raised in a new fork to unwind out of Inductor, past every `except Exception`."""


def helper_count(site: Site, inputs: list[Any]) -> int:
    """How many forks fit: each writes its own copy of the KV cache, and may copy the weights."""
    tensors = {id(each): each for each in (*site.weights, *inputs) if isinstance(each, torch.Tensor)}
    each = _BYTES_PER_HELPER + sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    threads = torch.get_num_threads()
    sides = 1 + len(site.spec.case.modes) if site.spec else 1  # all may be running at once
    spare = own_share(free_bytes(site.device) or 0, threads) // sides
    return min(_MOST_HELPERS, allowed_at_once(threads) - 1, spare // each)


class CompileAhead:
    def __init__(self, backend: Backend, site: Site) -> None:
        self._backend, self._site = backend, site
        self._waiting: deque[int] = deque()  # the helper of each coming graph
        self._to_skip: int | None = None  # in a helper: the graphs before its own
        self._last_seconds = 0.0

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._to_skip is not None:
            return self._compile_in_helper(graph, inputs)
        if self._waiting:
            _await(self._waiting.popleft(), _PATIENCE * self._last_seconds)
        started = time.monotonic()
        try:
            with private.on_compile_cache_miss(lambda: self._fork_helpers(inputs)):
                compiled = self._backend(graph, inputs)
        except _Forked:
            return graph.forward
        self._last_seconds = max(self._last_seconds, time.monotonic() - started)
        return compiled

    def _fork_helpers(self, inputs: list[Any]) -> None:
        if self._waiting or not (count := helper_count(self._site, inputs)) or not stop_openmp_threads():
            return
        for graphs_before in range(count):
            if (process := fork_quietly()) is None:
                return
            if process == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_SEARCH_SECONDS)
                self._to_skip = graphs_before
                raise _Forked
            self._waiting.append(process)

    def _compile_in_helper(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._to_skip:
            self._to_skip -= 1
            signal.alarm(_SEARCH_SECONDS)
            return graph.forward
        signal.alarm(0)
        try:
            self._backend(graph, inputs)
        finally:
            os._exit(0)


def _await(process: int, seconds: float) -> None:
    """Wait for a helper, but never kill it: its lock stops a half-written kernel from being loaded."""
    deadline = time.monotonic() + seconds
    while not os.waitpid(process, os.WNOHANG)[0] and time.monotonic() < deadline:
        serve.heartbeat()
        time.sleep(0.05)
