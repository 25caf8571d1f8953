"""Runs in the worker: answers the parent's requests, and reports progress."""

import faulthandler
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import invalidate_caches
from multiprocessing.connection import Connection
from typing import Any

from graphparity.base.words import News
from graphparity.errors import CouldNotRun, UsageError, first_line

_READING_SECONDS, _LEAST_READING = 0.25, 256  # blocks and pages
_parent: Connection | None = None
_last_beat = 0.0
_sending = threading.Lock()


def progress(activity: str, count: str = "", share: float | None = None) -> None:
    """Tell the user what is happening. It also shows the parent that this worker has not hung."""
    tell(News(activity, count, share))


def progress_through(activity: str, done: int, total: int) -> None:
    progress(activity, f"{done + 1} of {total}", done / total)


def tell(news: News | None) -> None:
    _tell("progress", news)


def give_up(error: UsageError | CouldNotRun) -> None:
    """Answer the parent from another thread, for a main thread that is stuck. The worker is then killed."""
    _tell("error", error)


def _tell(kind: str, value: object) -> None:
    if _parent is not None:
        with _sending:
            _parent.send((kind, value))


def detach() -> None:
    """Close the parent's channel in a process that a worker forked: only the worker may use it."""
    global _parent
    if _parent is not None:
        _parent.close()
    _parent = None


def heartbeat() -> None:
    """Restart the parent's timeout without saying anything. Cheap enough to call at every step."""
    global _last_beat
    if time.monotonic() - _last_beat > 0.2:
        _last_beat = time.monotonic()
        tell(None)


@contextmanager
def heartbeat_while_reading() -> Iterator[None]:
    """For a library's long download or read. It beats only while data comes in, so a hang still shows."""
    ended = threading.Event()

    def moved() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_inblock + usage.ru_oublock + usage.ru_majflt + usage.ru_minflt

    def watch() -> None:
        last = moved()
        while not ended.wait(_READING_SECONDS):
            if (now := moved()) > last + _LEAST_READING:
                last = now
                heartbeat()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def serve(channel: int) -> None:
    global _parent
    _parent = parent = Connection(channel)
    faulthandler.enable()
    directory, sys.path[:], variables = parent.recv()
    for name, text in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if text is None else {name: text})
    os.chdir(directory)
    invalidate_caches()
    parent.send(("value", None))
    opened: Any = None
    with ExitStack() as stack:
        while True:
            try:
                verb, function = parent.recv()
                if verb == "open":
                    opened, value = stack.enter_context(function()), None
                elif verb == "close":
                    value = stack.close()  # type: ignore[func-returns-value]
                else:
                    value = function(opened) if verb == "method" else function()
                _tell("value", value)
            except (UsageError, CouldNotRun) as error:
                parent.send(("error", error))
            except BaseException as error:  # user code may even call sys.exit
                with suppress(OSError):  # the log's disk may be full
                    traceback.print_exc(limit=-6)
                parent.send(("raised", first_line(error)))
