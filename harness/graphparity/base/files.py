"""Reads users' text and JSON files, and writes files atomically."""

import codecs
import errno
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphparity.base.sizes import MAX_FILE_BYTES
from graphparity.errors import UsageError

LFS_POINTER = "version https://git-lfs"
_LONGEST_NAME = 255
# It tries twice, since a worker that is being killed may still add a file.
_JANITOR = 'read -r _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'


def read_text(path: str | Path, limit: int = MAX_FILE_BYTES) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark. Any line ending becomes a newline."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # a pipe has none
            raw = b"" if size > limit else file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {_cause(error)}") from None
    if max(size, len(raw)) > limit:
        raise UsageError(f"{path} is over the limit of {limit // 2**20} MiB; split it")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = _with_newlines(raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        before = _with_newlines(error.object[: error.start].decode("utf-16" if wide else "utf-8", "replace"))
        raise _not_text(path, before, f"not {'UTF-16' if wide else 'UTF-8'} text") from None
    if "\0" in text:
        cause = "it holds NUL bytes, as a binary file does, or UTF-16 with no byte-order mark"
        raise _not_text(path, text.partition("\0")[0], cause)
    return text.replace("\n\ufeff", "\n")  # files that were joined keep their marks


def require_writable(path: str | Path) -> None:
    """Raise UsageError if `path` cannot be written, so as to fail before a long run, not after it."""
    if max(map(len, map(os.fsencode, Path(path).absolute().parts))) > _LONGEST_NAME:
        raise UsageError(f"cannot write {str(path)[:60]}...: the name is too long; shorten it")
    try:
        if Path(path).is_dir():
            raise UsageError(f"cannot write {path}: it is a folder; name a file")
        if Path(path).exists() and not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}: it is read-only; choose another place")
        if _is_stream(Path(path)):
            return
        folder = next(place for place in Path(path).resolve().parents if place.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write {path}: {folder} is not a writable folder; choose another place")
        with tempfile.TemporaryFile(dir=folder) as probe:  # only a write shows a full disk
            probe.write(b"\n")
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise _unwritable(path, error) from None


def write_text(path: str | Path, text: str) -> None:
    """Replace the file in one step, so that a reader or a crash sees the old one or the new one."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if _is_stream(Path(path)):
            with suppress(BrokenPipeError):  # its reader has had enough
                Path(path).write_bytes(data)
        else:
            replace_file(Path(path).resolve(), data)
    except (OSError, RuntimeError) as error:
        raise _unwritable(path, error) from None


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, which cannot be replaced by a rename."""
    return path.exists() and not path.is_file()


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(path: str | Path, before: str, cause: str) -> UsageError:
    line = before.count("\n") + 1
    return UsageError(f"{path}, line {line}: {cause}; save the file as UTF-8")


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _unwritable(path: str | Path, error: Exception) -> UsageError:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return UsageError(f"cannot write {path}: {_cause(error)}; {'make room, or ' * full}choose another place")


def replace_file(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # first, so that a private file is never readable
                shutil.copymode(target, draft)
                os.chown(draft, -1, target.stat().st_gid)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def stamp_of(path: str | Path) -> str:
    """Changes whenever the file does."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path costs more than the call, and thousands are asked
    except (OSError, ValueError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder that is removed afterwards, even if this process is killed."""
    with tempfile.TemporaryDirectory(prefix="graphparity-") as folder:
        quiet = subprocess.DEVNULL
        words = ["/bin/sh", "-c", _JANITOR, "janitor", folder]
        janitor = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
        try:
            yield Path(folder)
        finally:
            janitor.communicate(b"\n")
