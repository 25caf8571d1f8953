"""Where a case's golden file is, and which files belong to no case."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

DEFAULT_FOLDER = "golden"
KIND = "graphparity golden"

_LONGEST_STEM = 120
_HEAD_BYTES = 400


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")


def file_name(name: str) -> str:
    """One plain file name, whatever the case is called. A name that had to change gets a hash."""
    stem = slug(name)[:_LONGEST_STEM]
    if stem != name or not stem:
        mark = hashlib.sha256(name.encode("utf-8", "backslashreplace")).hexdigest()[:8]
        stem = f"{stem}-{mark}".lstrip("-")
    return f"{stem}.json"


def orphans(folder: Path, names: Iterable[str]) -> list[Path]:
    """Golden files that none of these cases owns. Other files and subfolders are never counted."""
    owned = {file_name(name).lower() for name in names}
    return [path for path in sorted(folder.glob("*.json")) if path.name.lower() not in owned and _ours(path)]


def _ours(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return f'"{KIND}"'.encode() in file.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError:  # another run has just removed it, or it is someone else's
        return False
