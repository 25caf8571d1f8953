"""What Inductor does once before its first kernel, done on a spare core while Dynamo traces."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from graphparity_modes import private
from graphparity_modes.spare_cores import fork_quietly


class HeadStart:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._thread: threading.Thread | None = None

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """With an empty cache the work outlasts the tracing, so a fork does it, and leaves files."""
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
            if process and os.getpid() == parent:  # a scout comes through here too
                os.waitpid(process, 0)

    def before_inductor(self) -> None:
        """Inductor guards its files against other processes, but not its memory against other threads."""
        if self._thread:
            self._thread.join()


def _quietly(work: Callable[[], None]) -> None:
    with suppress(Exception):  # Inductor meets the same error, and can report it
        work()
