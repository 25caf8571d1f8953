"""Computes each reference once a run, however many tests and xdist workers need it."""

import fcntl
import hashlib
import json
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from graphparity.baseline import Baseline, Baselines
from graphparity.errors import CouldNotRun

_VOLATILE = ("PYTEST_", "PWD", "OLDPWD")


class References:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._known: dict[str, Any] = {}

    def baselines(self) -> Baselines:
        return _SharedBaselines(self)

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """A test that changes the folder or the environment may change the model, so both are in the key."""
        environment = sorted(item for item in os.environ.items() if not item[0].startswith(_VOLATILE))
        name = _digest([key, str(Path.cwd()), environment])
        if name not in self._known:
            with self.alone(name):
                self._known[name] = _through(self._folder / name, compute) if self._folder else compute()
        return self._known[name]

    @contextmanager
    def alone(self, key: str) -> Iterator[None]:
        """One worker at a time. The system frees the lock of one that dies."""
        with ExitStack() as stack:
            if self._folder is not None:
                with suppress(OSError):  # on a full disk, each worker does the work for itself
                    lock = stack.enter_context((self._folder / f"{_digest(key)}.lock").open("a"))
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield


class _SharedBaselines(Baselines):
    def __init__(self, references: References) -> None:
        super().__init__()
        self._references = references

    def compute(self, key: str, run: Callable[[], Baseline]) -> Baseline | CouldNotRun:
        found: Baseline | CouldNotRun = self._references.once(key, lambda: Baselines.compute(self, key, run))
        return found


def _through(path: Path, compute: Callable[[], Any]) -> Any:
    """Only this run's own workers write these pickles, in a folder that no other user can enter."""
    if path.exists():
        return pickle.loads(path.read_bytes())
    value, draft = compute(), path.with_suffix(f".{os.getpid()}.draft")
    try:
        draft.write_bytes(pickle.dumps(value))
        draft.replace(path)
    except OSError:  # sharing only saves time
        with suppress(OSError):
            draft.unlink()
    return value


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
