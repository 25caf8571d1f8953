"""Computes each reference once a run, however many tests and xdist workers need it."""

import fcntl
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from graphparity.flow.memo import Memo

T = TypeVar("T")

_VOLATILE = ("PYTEST_", "PWD", "OLDPWD")


class SharedMemo(Memo):
    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """`Memo.once`, keyed also by the directory and environment, since either may change the model."""
        environment = sorted(item for item in os.environ.items() if not item[0].startswith(_VOLATILE))
        return super().once([key, str(Path.cwd()), environment], compute)

    def obtain(self, name: str, compute: Callable[[], object]) -> object:
        with self.alone(name):
            return _through(self._folder / name, compute) if self._folder else compute()

    @contextmanager
    def alone(self, key: str) -> Iterator[None]:
        """Hold a file lock on `key` across xdist workers. The system frees the lock of one that dies."""
        with ExitStack() as stack:
            if self._folder is not None:
                with suppress(OSError):  # on a full disk, each worker does the work for itself
                    name = hashlib.sha256(os.fsencode(key)).hexdigest()
                    lock = stack.enter_context((self._folder / f"{name}.lock").open("a"))
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _through(path: Path, compute: Callable[[], Any]) -> Any:
    """Cache a value in a pickle. Only this run's workers write these, in a folder closed to other users."""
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
