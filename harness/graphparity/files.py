"""Reading what users wrote, and writing without ever leaving half a file."""

import codecs
import json
import os
import secrets
from pathlib import Path
from typing import Any

from graphparity.errors import UsageError

MAX_FILE_BYTES = 256 * 2**20
_LONGEST_NAME = 255


def read_text(path: str | Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; any line ending becomes a newline."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB; split it")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | Path, fix: str) -> Any:
    """For a file that this program wrote; `fix` says how to get a whole one."""
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not whole JSON ({error}); {fix}") from None


def require_writable(path: str | Path) -> None:
    """Fail before a long run, not after it."""
    target = Path(path).absolute()
    if max(map(len, map(os.fsencode, target.parts))) > _LONGEST_NAME:
        raise UsageError(f"cannot write {str(path)[:60]}...: the name is too long; shorten it")
    if target.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder; name a file")
    nearest = next(place for place in (target, *target.parents) if place.exists())
    if (nearest != target and not nearest.is_dir()) or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {path}: {nearest} is not a writable folder; choose another place")


def write_text(path: str | Path, text: str) -> None:
    """Replace the file in one step, so that a reader or a crash sees the old one or the new one."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or device cannot be replaced
            Path(path).write_bytes(data)
        else:
            _replace(Path(path).resolve(), data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
