"""The user's own code: its source files, and the objects that `package.module:name` strings name."""

import inspect
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from itertools import chain
from pathlib import Path
from traceback import extract_tb
from typing import Any

from graphparity.errors import CouldNotRun, Unavailable, UsageError, first_line
from graphparity.outside import USUAL_PACKAGES

_NATIVE = (".pyx", ".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".rs")
_SUFFIXES = (".py", ".h", ".hpp", ".cuh", ".sh", *_NATIVE)
_INSTALLED = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# How the folders of tools and compilers begin.
_NOT_SOURCE = (".", *_INSTALLED, "node_modules", "torch_compile_debug", "torchinductor_")

_REFERENCE = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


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


def loaded_files() -> list[str]:
    """The files of the modules that this process has imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def resolve(reference: str) -> Any:
    """Import what `reference` names.

    A wrong name raises UsageError; a missing package, Unavailable; any other broken import, CouldNotRun.
    """
    if not is_reference(reference):
        raise UsageError(f"{reference!r} is not of the form package.module:name")
    module_name, _, attribute = reference.partition(":")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name and f"{module_name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"cannot import {module_name!r}; put it in the current directory or on PYTHONPATH"
            ) from None
        raise import_failure(module_name, error) from None
    except ImportError as error:
        raise _broken(module_name, error) from None
    except SyntaxError as error:
        raise UsageError(f"cannot import {module_name!r}: {error}") from None
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(f"module {module_name!r} has no {attribute!r}; check {reference!r}") from None


def import_failure(importer: str, error: ImportError) -> CouldNotRun:
    """Unavailable for a package that is not installed, which a gate may skip; otherwise a plain failure."""
    if error.name and not (isinstance(error, ModuleNotFoundError) and _is_another_package(error.name)):
        return _broken(importer, error)
    return Unavailable(f"{importer} needs a package that is missing ({first_line(error)})")


def _is_another_package(missing: str) -> bool:
    """Whether an absent module is one to install, and no part of the project or of a package that is here."""
    if parent := sys.modules.get(missing.rpartition(".")[0]):
        # Only a namespace, such as `google`, is filled by separate packages.
        folders = () if getattr(parent, "__file__", None) else getattr(parent, "__path__", ())
        return any(map(is_installed, folders))
    if any(file.suffix in _NATIVE for file in project_sources()) and not _is_dependency(missing):
        return False  # a build can give its extension any name
    # A file that imports its own name, or a package inside another, only wraps the missing one.
    wraps = re.compile(rf"\b(import|from) +{re.escape(missing)}\b".encode()).search
    return not any(
        (file.name == f"{missing}.py" and not wraps(read_source(file) or b""))
        or (file.parts[-2:] == (missing, "__init__.py") and not (file.parents[1] / file.name).exists())
        for file in project_sources()
    )


def _is_dependency(module: str) -> bool:
    """Whether the project's pyproject.toml or requirements name it, or it is one of the usual ones."""
    root, names = Path((git("rev-parse", "--show-toplevel") or ".").strip()), list(USUAL_PACKAGES)
    with suppress(OSError, ValueError, AttributeError, TypeError):
        for file in (*root.glob("requirements*.txt"), *root.glob("requirements*/*.txt")):
            names += file.read_text(encoding="utf-8-sig").splitlines()
        project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8-sig")).get("project", {})
        names += chain(project.get("dependencies", ()), *project.get("optional-dependencies", {}).values())
    return module.lower() in {
        re.split(r"[^\w-]", name.strip())[0].lower().replace("-", "_") for name in names
    }


def _broken(module_name: str, error: ImportError) -> CouldNotRun:
    last = [frame for frame in extract_tb(error.__traceback__) if not frame.filename.startswith("<")][-1]
    return CouldNotRun(
        f"{module_name} has a broken import ({first_line(error)}); mend {last.filename}, line {last.lineno}"
    )


def resolve_function(reference: str, *parameters: str, keywords: Sequence[str] = ()) -> Any:
    """`resolve`, also checking that the result can be called with these arguments."""
    function = resolve(reference)
    try:
        inspect.signature(function).bind(*parameters, **dict.fromkeys(keywords))
    except ValueError:
        pass  # a built-in that does not tell
    except TypeError as error:
        wanted = ", ".join([*parameters, *(f"{keyword}=" for keyword in keywords)])
        raise UsageError(f"{reference} must be a function of ({wanted}): {error}") from None
    return function


@dataclass(frozen=True)
class Named:
    """A function or class that is imported only when it is called, which may be in a worker."""

    reference: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve(self.reference)(*args, **kwargs)
