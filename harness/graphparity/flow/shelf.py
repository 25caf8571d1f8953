"""The folder in which baselines are kept between runs. Whatever goes wrong with it costs only time.

An entry is a zip of arrays and one JSON text. The zip's checksums show damage, and nothing in it is a pickle.
"""

import io
import json
import os
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from graphparity.base.check import Finding, Fit, Level, Noise
from graphparity.base.errors import UsageError
from graphparity.base.files import replace_file
from graphparity.base.routes import Routes
from graphparity.base.trace import Path as StepPath
from graphparity.base.trace import Trace
from graphparity.rule.tolerance import Measured, RouteNoise

FOLDER_VARIABLE, SIZE_VARIABLE = "GRAPHPARITY_CACHE_DIR", "GRAPHPARITY_CACHE_MB"
_USUAL_MEGABYTES = 512
_ENTRY = re.compile(r"[0-9a-f]{64}\.npz")
_CLASSES = (Finding, Fit, Level, Measured, Noise, RouteNoise, Routes, StepPath, Trace)
_BY_NAME = {kind.__name__: kind for kind in _CLASSES}


def capacity() -> int:
    """In bytes. With 0, nothing is kept or reused."""
    asked = os.environ.get(SIZE_VARIABLE) or str(_USUAL_MEGABYTES)
    if not (asked.isdecimal() and len(asked) < 12):
        raise UsageError(f"{SIZE_VARIABLE} must be a whole number of megabytes, not {asked[:40]!r}")
    return int(asked) * 2**20


def take(key: str) -> Any | None:
    try:
        with np.load(path := _folder() / f"{key}.npz", allow_pickle=False) as stored:
            own_key, value = _unpacked(json.loads(stored["text"].tobytes()), stored)
    except Exception:  # a damaged zip raises any of a dozen kinds
        return None
    with suppress(OSError):
        path.touch()
    return value if own_key == key else None


def put(key: str, value: Any) -> None:
    arrays: dict[str, Any] = {}
    with suppress(OSError, TypeError, RuntimeError):  # another package's runner may return anything
        text, content = json.dumps(_packed((key, value), arrays)), io.BytesIO()
        np.savez_compressed(content, text=np.frombuffer(text.encode(), np.uint8), **arrays)
        if content.tell() <= capacity():
            replace_file(_folder() / f"{key}.npz", content.getvalue())
        _drop_least_used()


def _folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named).expanduser() / "baselines"
    import platformdirs  # late, since `compare` runs with numpy alone

    return platformdirs.user_cache_path("graphparity") / "baselines"


def _drop_least_used() -> None:
    entries = {path: path.stat() for path in _folder().iterdir() if _ENTRY.fullmatch(path.name)}
    room = capacity()
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        if (room := room - entries[path].st_size) < 0:
            path.unlink(missing_ok=True)


def _packed(value: Any, arrays: dict[str, Any]) -> Any:
    """JSON in which each container says what it is, so that it comes back the same."""
    if isinstance(value, np.ndarray):
        arrays[name := f"array{len(arrays)}"] = value
        return ["array", name]
    if type(value) in _CLASSES:
        return [type(value).__name__, *(_packed(getattr(value, each.name), arrays) for each in fields(value))]
    if type(value) in (tuple, list, dict):
        items = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, *(_packed(item, arrays) for item in items)]
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(data: Any, arrays: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, *items = data
    if kind == "array":
        return arrays[items[0]]
    members = [_unpacked(item, arrays) for item in items]
    containers: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}
    return containers[kind](members) if kind in containers else _BY_NAME[kind](*members)
