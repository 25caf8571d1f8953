"""The folder in which baselines are kept between runs. Whatever goes wrong with it costs only time."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from graphparity.base.files import replace_file, stamp_of
from graphparity.errors import UsageError
from graphparity.store.baseline import Recording, kept_bytes, read_kept

FOLDER_VARIABLE, SIZE_VARIABLE = "GRAPHPARITY_CACHE_DIR", "GRAPHPARITY_CACHE_MB"
_USUAL_MEGABYTES = 512
_LARGE_FILE, _CLOCK_STEP = 2**24, 2.0  # bytes; and seconds, within which a second write may not show
_ENTRY = re.compile(r"[0-9a-f]{64}\.[.\w]+")


def capacity() -> int:
    """In bytes. With 0, nothing is kept or reused."""
    asked = os.environ.get(SIZE_VARIABLE) or str(_USUAL_MEGABYTES)
    if not (asked.isdecimal() and len(asked) < 12):
        raise UsageError(f"{SIZE_VARIABLE} must be a whole number of megabytes, not {asked[:40]!r}")
    return int(asked) * 2**20


def take(key: str) -> Recording | None:
    try:
        recording = read_kept((path := _folder() / f"{key}.json.gz").read_bytes())
    except Exception:  # a damaged file raises any of a dozen kinds
        return None
    with suppress(OSError):
        path.touch()
    return recording if recording.name == key else None


def put(recording: Recording) -> None:
    """Its name is its key."""
    with suppress(OSError, TypeError, RuntimeError):  # another package's runner may return anything
        if len(content := kept_bytes(recording)) <= capacity():
            replace_file(_folder() / f"{recording.name}.json.gz", content)
        _drop_least_used()


def file_digest(path: Path) -> bytes:
    """A large file's sha256 is kept until the file is written again, which always moves its ctime."""
    status = path.stat()
    known = f"{path.resolve()} {stamp_of(path)} {status.st_ctime_ns}".encode(errors="surrogateescape")
    entry = _folder() / f"{hashlib.sha256(known).hexdigest()}.sha256"
    keeps = capacity() and status.st_size >= _LARGE_FILE and time.time() - status.st_ctime > _CLOCK_STEP
    with suppress(OSError):
        if keeps and len(digest := entry.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError, UsageError):
        if keeps:
            replace_file(entry, digest)
    return digest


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
