"""Dataclasses to and from plain data (JSON, TOML, a spec's arguments), checked against their annotations."""

import dataclasses
import hashlib
import json
import math
import reprlib
from collections.abc import Mapping
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from graphparity.base.sizes import require_shallow
from graphparity.environment import redacted
from graphparity.errors import UsageError, unknown

T = TypeVar("T")

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list",
    dict: "a table",
    NoneType: "nothing",
}


class _WrongType(UsageError):
    """The value itself has the wrong type, so another arm of a union may still take it."""


def to_data(value: Any) -> Any:
    """Plain data that strict JSON can hold. A class with `to_data` chooses its own form."""
    if hasattr(value, "to_data"):
        return value.to_data()
    if dataclasses.is_dataclass(value):
        return fields_to_data(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def digest_of(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=repr).encode()).hexdigest()


def fields_to_data(value: Any) -> dict[str, Any]:
    return {field.name: to_data(getattr(value, field.name)) for field in dataclasses.fields(value)}


def defaults_of(kind: Any) -> dict[str, Any]:
    """By field, for those that have one."""
    made = {f.name: f.default_factory() for f in dataclasses.fields(kind) if callable(f.default_factory)}
    return made | {
        f.name: f.default for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING
    }


def from_data(kind: type[T], data: Any, where: str, *, ignore_unknown: bool = False) -> T:
    """Build `kind` from `data`, or raise a UsageError that names the place in `where`.

    `ignore_unknown` is for stored files, to which a later release may add fields.
    """
    built: T = _convert(kind, data, where, ignore_unknown)
    return built


def _convert(kind: Any, data: Any, where: str, lenient: bool) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        require_shallow(data, where)
        return data
    if dataclasses.is_dataclass(kind) and type(data) is kind:
        return data
    if origin in (Union, UnionType):
        if data is None and NoneType in arguments:
            return None
        for arm in arguments:
            try:
                return _convert(arm, data, where, lenient)
            except _WrongType:
                continue
    elif origin is Literal or (isinstance(origin, type) and issubclass(origin, Enum)):
        choices = {name: name for name in arguments} or {member.value: member for member in kind}
        if isinstance(data, str):
            if data not in choices:
                raise unknown(where, data, choices)
            return choices[data]
    elif hasattr(kind, "from_data"):
        return kind.from_data(data)
    elif dataclasses.is_dataclass(kind):
        if isinstance(data, Mapping):
            return _build(kind, data, where, lenient)
    elif origin is tuple:
        if isinstance(data, list | tuple):
            return tuple(_convert(arguments[0], x, f"{where}[{i}]", lenient) for i, x in enumerate(data))
    elif origin is dict:
        if isinstance(data, Mapping):
            return {str(key): _convert(arguments[1], x, f"{where}.{key}", lenient) for key, x in data.items()}
    elif kind is float:
        if type(data) is int or isinstance(data, float) or data in ("nan", "inf", "-inf"):
            try:
                return float(data)
            except OverflowError:
                raise UsageError(f"{where} is too large for a float; correct it") from None
    elif isinstance(data, kind) and (kind is bool or not isinstance(data, bool)):
        return data
    raise _WrongType(f"{where} must be {_noun(kind)}, not {redacted(reprlib.repr(data))}")


def _build(kind: Any, data: Mapping[str, Any], where: str, lenient: bool) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for key in data:
        if key not in fields and not lenient:
            raise UsageError(f"{where}: {unknown('key', key, fields)}")
    values = {}
    for name, field in fields.items():
        if name in data:
            try:
                values[name] = _convert(_hints(kind)[name], data[name], f"{where}.{name}", lenient)
            except _WrongType as error:
                raise UsageError(str(error)) from None
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{where} needs {name!r}")
    return kind(**values)


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


def _noun(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        return " or ".join(_noun(arm) for arm in get_args(kind) if arm is not NoneType)
    return _NOUNS.get(origin, "a table" if dataclasses.is_dataclass(kind) else "text")
