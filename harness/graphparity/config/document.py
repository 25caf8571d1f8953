"""Finds the config, parses it, and knows the line on which each key stands."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from graphparity.base.files import read_text
from graphparity.base.schema import from_data
from graphparity.base.sizes import MAX_CONFIG_BYTES, MAX_NESTING, require_shallow, too_deep
from graphparity.errors import UsageError, unknown

CONFIG_NAME = "graphparity.toml"
PYPROJECT = "pyproject.toml"

T = TypeVar("T")
Keys = tuple[str | int, ...]

_SECTION = ("tool", "graphparity")
_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*"""
_STATEMENT = re.compile(rf"^[ \t]*(?:\[.*\][ \t]*(?:#.*)?$|{_KEY}[.=])", re.MULTILINE)
# tomllib's time and memory grow with the square of a key's length.
_DEEP_KEY = re.compile(rf"^[ \t\[]*(?:{_KEY}\.[ \t]*){{{MAX_NESTING}}}", re.MULTILINE)


@dataclass(frozen=True)
class ConfigValue:
    """A config value with its file and key path, so that an error can name its line."""

    value: Any
    path: Path
    text: str
    keys: Keys = ()

    def child(self, key: str | int) -> "ConfigValue":
        return ConfigValue(self.value[key], self.path, self.text, (*self.keys, key))

    def read(self, kind: type[T]) -> T:
        with self.blamed():
            return from_data(kind, self.value, self.name)

    def table(self, known: Iterable[str]) -> dict[str, "ConfigValue"]:
        """This table's settings by normalised key (`Batch-Size` is `batch_size`). Refuses unknown keys."""
        settings: dict[str, ConfigValue] = {}
        names = list(known)
        for key in self.read(dict[str, Any]):
            if (name := _usual(key)) not in names:
                raise self.child(key).error(
                    str(unknown("key", name, names)).replace(repr(name), repr(key), 1)
                )
            if name in settings:
                raise self.child(key).error(f"{name} is given twice, in two spellings; keep one")
            settings[name] = self.child(key)
        return settings

    def tables(self) -> list["ConfigValue"]:
        if not isinstance(self.value, list):
            header = ".".join(key for key in self.keys if isinstance(key, str))
            raise self.error(f"{self.name} must be a list of tables; begin each with [[{header}]]")
        return [self.child(index) for index in range(len(self.value))]

    @property
    def name(self) -> str:
        return next((_usual(key) for key in reversed(self.keys) if isinstance(key, str)), "the config")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self.error(str(error)) from None

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.path}, line {_line_of(self.keys, self.text)}: {message}")


def find_config(start: Path) -> Path | None:
    """The nearest config file at or above `start`, looking no higher than the repository's root."""
    for folder in (start, *start.parents):
        if (folder / CONFIG_NAME).exists():
            return folder / CONFIG_NAME
        if has_section(folder / PYPROJECT):
            return folder / PYPROJECT
        if (folder / ".git").exists():
            break
    return None


def has_section(pyproject: Path) -> bool:
    if (
        not pyproject.is_file()
        or _SECTION[-1] not in (text := read_text(pyproject, MAX_CONFIG_BYTES)).lower()
    ):
        return False
    return _section(ConfigValue(_parse(pyproject, text), pyproject, text)) is not None


def read_document(path: Path) -> ConfigValue:
    text = read_text(path, MAX_CONFIG_BYTES)
    whole = ConfigValue(_parse(path, text), path, text)
    if section := _section(whole):
        return section
    if path.name == PYPROJECT:
        raise UsageError(f"{path} has no [tool.graphparity] table; add one, or run `graphparity init`")
    return whole


def _usual(key: str) -> str:
    return key.lower().replace("-", "_")


def _section(whole: ConfigValue) -> ConfigValue | None:
    found = [whole]
    for name in _SECTION:
        found = [
            s.child(key) for s in found if isinstance(s.value, dict) for key in s.value if _usual(key) == name
        ]
    if len(found) > 1:
        raise found[1].error("[tool.graphparity] is spelt in two ways; keep one")
    return found[0] if found else None


def _parse(path: Path, text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise too_deep(path)
    data = _load(path, text)
    require_shallow(data, path)
    try:
        repr(data)  # a hexadecimal number may be too long for any message to show
    except ValueError:
        raise UsageError(f"{path} holds a number of thousands of digits; correct it") from None
    return data


def _load(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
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
    """A key's line number. tomllib keeps no positions, so find the shortest prefix that defines it."""
    starts = [0, *(found.start() for found in _STATEMENT.finditer(text)), len(text)]

    def defined_by(statement: int) -> bool:
        for end in starts[statement + 1 :]:  # a line inside a string or a list may look like a statement
            try:
                return _holds(tomllib.loads(text[:end]), keys)
            except tomllib.TOMLDecodeError:
                continue
        return True

    return text.count("\n", 0, starts[bisect_left(range(len(starts) - 1), True, key=defined_by)]) + 1
