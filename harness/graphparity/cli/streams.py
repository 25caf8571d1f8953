"""Standard output and error that nobody need be reading: a run outlives `| head`, and a closed terminal."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_LAST_STANDARD_DESCRIPTOR = 2


class _Outlet:
    """A stream that discards its text from the first write that fails."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python gives None for one that was closed from the start
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        with self._discarding():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes the stream again as it exits, and a failure there would change the exit code.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())
            os.close(null)
            if not isinstance(error, BrokenPipeError):
                print(f"graphparity: the rest of the output is lost: {error.strerror}", file=sys.stderr)


@contextmanager
def forgiving_streams() -> Iterator[None]:
    # A closed standard descriptor would be given to a worker's socket, and be overwritten in the worker.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _LAST_STANDARD_DESCRIPTOR:
        os.set_inheritable(spare, True)
    os.close(spare)
    out, err = (cast(TextIO, _Outlet(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()
