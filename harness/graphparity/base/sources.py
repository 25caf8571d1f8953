"""The user's own source files, as against installed packages. The project is the current folder."""

import os
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = (".py", ".pyx", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".hip", ".rs", ".sh")
_INSTALLED = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# How the folders of tools and compilers begin.
_NOT_SOURCE = (".", *_INSTALLED, "node_modules", "torch_compile_debug", "torchinductor_")


def git(*words: str) -> str | None:
    """What git prints, or None outside a repository."""
    try:
        return os.fsdecode(subprocess.check_output(["git", *words], stderr=subprocess.DEVNULL))
    except (OSError, subprocess.CalledProcessError):
        return None


def project_sources() -> Iterator[Path]:
    """Those of the repository that git does not ignore, even if just deleted; with none, the folder's."""
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", ":/")
    for path in map(Path, filter(None, (listed or ".").split("\0"))):
        if not any(part.startswith(_NOT_SOURCE) for part in path.parts if part != ".."):
            yield from sources_under(path)


def sources_under(path: Path) -> Iterator[Path]:
    if path.suffix in _SUFFIXES:
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith(_NOT_SOURCE)]
        yield from (Path(folder, name) for name in names if name.endswith(_SUFFIXES))


def read_source(path: Path) -> bytes | None:
    """Its bytes, whatever line endings it was checked out with. None if it is gone or unreadable."""
    try:
        return path.read_bytes().replace(b"\r\n", b"\n") if path.is_file() else None
    except OSError:
        return None


def is_installed(path: str) -> bool:
    return any(f"/{folder}/" in path for folder in _INSTALLED) or path.startswith(_STANDARD_LIBRARY)
