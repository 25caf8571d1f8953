"""Finds the config, parses it, and knows the line on which each key stands."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from graphparity.errors import UsageError, unknown
from graphparity.files import read_text
from graphparity.schema import from_data

CONFIG_NAME = "graphparity.toml"
PYPROJECT = "pyproject.toml"

T = TypeVar("T")
Keys = tuple[str | int, ...]

_SECTION = ("tool", "graphparity")


@dataclass(frozen=True)
class Setting:
    """A value, and where it was written."""

    value: Any
    path: Path
    text: str
    keys: Keys = ()

    def child(self, key: str | int) -> "Setting":
        return Setting(self.value[key], self.path, self.text, (*self.keys, key))

    def read(self, kind: type[T]) -> T:
        with self.blamed():
            return from_data(kind, self.value, self.name)

    def table(self, known: Iterable[str]) -> dict[str, "Setting"]:
        settings, names = {key: self.child(key) for key in self.read(dict[str, Any])}, list(known)
        for key, setting in settings.items():
            if key not in names:
                raise setting.error(str(unknown("key", key, names)))
        return settings

    def tables(self) -> list["Setting"]:
        if not isinstance(self.value, list):
            header = ".".join(key for key in self.keys if isinstance(key, str))
            raise self.error(f"{self.name} must be a list of tables; begin each with [[{header}]]")
        return [self.child(index) for index in range(len(self.value))]

    @property
    def name(self) -> str:
        return next((key for key in reversed(self.keys) if isinstance(key, str)), "the config")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self.error(str(error)) from None

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.path}, line {_line_of(self.keys, self.text)}: {message}")


def find_config(start: Path) -> Path | None:
    """The nearest one, looking no higher than the repository's root."""
    for folder in (start, *start.parents):
        if (folder / CONFIG_NAME).exists():
            return folder / CONFIG_NAME
        if has_section(folder / PYPROJECT):
            return folder / PYPROJECT
        if (folder / ".git").exists():
            break
    return None


def has_section(pyproject: Path) -> bool:
    if not pyproject.is_file() or _SECTION[-1] not in (text := read_text(pyproject)):
        return False
    return _holds(_parse(pyproject, text), _SECTION)


def read_document(path: Path) -> Setting:
    text = read_text(path)
    whole = Setting(_parse(path, text), path, text)
    if _holds(whole.value, _SECTION):
        return whole.child(_SECTION[0]).child(_SECTION[1])
    if path.name == PYPROJECT:
        raise UsageError(f"{path} has no [tool.graphparity] table; add one, or run `graphparity init`")
    return whole


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        found = re.search(r"\(at line (\d+),", str(error))
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        cause = str(error).rsplit(" (at ", 1)[0]
        raise UsageError(f"{path}, line {line}: not valid TOML ({cause}); correct that line") from None


def _holds(data: Any, keys: Keys) -> bool:
    try:
        for key in keys:
            data = data[key]
    except (LookupError, TypeError):
        return False
    return True


def _line_of(keys: Keys, text: str) -> int:
    """tomllib keeps no positions, so this asks it how much of the file it takes to define the key."""
    lines = text.split("\n")

    def defined_by(line: int) -> bool:
        for end in range(line + 1, len(lines) + 1):  # on to the end of the statement
            try:
                return _holds(tomllib.loads("\n".join(lines[:end])), keys)
            except tomllib.TOMLDecodeError:
                continue
        return True

    return bisect_left(range(len(lines)), True, key=defined_by) + 1
