"""Keeps what is costly to compute, such as a reference's run, for the length of one command or pytest run."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from graphparity.base.files import stamp_of
from graphparity.base.registry import MINI_PREFIX
from graphparity.base.schema import digest_of, to_data
from graphparity.case import Case, Role, options_of
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun

T = TypeVar("T")


class Memo:
    """A thread-safe cache of computed values. It caches CouldNotRun failures too."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """The value of `compute`, called only once for each `key`, which must be JSON-serialisable."""
        name = digest_of(key)
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._known:
                self._known[name] = self.obtain(name, partial(_value_or_failure, compute))
        if isinstance(found := self._known[name], CouldNotRun):
            raise found
        return cast(T, found)

    def obtain(self, name: str, compute: Callable[[], object]) -> object:
        """Compute a value that is not cached yet. A subclass may share the work between processes."""
        return compute()


def reference_key(case: Case) -> object:
    """A memo key made of every field of a case that can change what its reference does."""
    engine = engine_of(case.reference)
    options = to_data(case) | dict.fromkeys(options_of(Role.CANDIDATES))
    return [options, case.env, engine and engine.env, list(map(model_stamps, case.adapter))]


def model_stamps(model: str) -> list[str]:
    """Change whenever a local model, or an adapter's local base, is saved again."""
    place = model.removeprefix(MINI_PREFIX).partition(",")[0] if model.startswith(MINI_PREFIX) else model
    if not os.path.isdir(place):  # noqa: PTH112 - Path raises on a long name
        return [stamp_of(place)]
    folders = [Path(place)]
    with suppress(OSError, ValueError, LookupError, TypeError):
        folders.append(
            Path(json.loads(Path(place, "adapter_config.json").read_bytes())["base_model_name_or_path"])
        )
    return sorted(stamp_of(file) for folder in folders for file in folder.glob("*") if file.is_file())


def _value_or_failure(compute: Callable[[], object]) -> object:
    try:
        return compute()
    except CouldNotRun as failure:
        return failure
