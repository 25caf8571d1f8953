"""pytest's parallel workers take turns on an accelerator, so that each finds all of its memory free."""

import fcntl
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_RUN_VARIABLE = "PYTEST_XDIST_TESTRUNUID"
_holders: Counter[str] = Counter()
_files: dict[str, BinaryIO] = {}
_counting: dict[str, threading.Lock] = {}


@contextmanager
def own_turn(device: str) -> Iterator[None]:
    """The workers of one process share its turn."""
    if device == "cpu" or not (run := os.environ.get(_RUN_VARIABLE, "")).isalnum():
        yield
        return
    kind, _, index = device.partition(":")
    name = "".join(filter(str.isalnum, f"{kind}{index or 0}"))
    with _counting.setdefault(name, threading.Lock()):
        if not _holders[name]:
            _files[name] = Path(tempfile.gettempdir(), f"graphparity-{run}-{name}.lock").open("ab")  # noqa: SIM115
            fcntl.flock(_files[name], fcntl.LOCK_EX)
        _holders[name] += 1
    try:
        yield
    finally:
        with _counting[name]:
            _holders[name] -= 1
            if not _holders[name]:
                _files.pop(name).close()
