"""Work on a spare core while Dynamo traces: when it is allowed, and Inductor's one-time preparations."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from graphparity.base import registry
from graphparity.base.part import Stage
from graphparity.base.runner import RunSpec
from graphparity.workers import serve
from graphparity.workers.concurrency import allowed_at_once
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private
from graphparity_modes.models.load import is_factory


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
    own = all(part.name in registry.PARTS and part.stage in stages for part in spec.mode.parts)
    return own and not spec.case.trust_remote_code and not is_factory(spec.case.model)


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
