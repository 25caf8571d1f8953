"""Mode specs: Python call syntax with literal arguments, joined by `+`. Parsed, never evaluated."""

import ast
import dataclasses
import reprlib
import sys
import warnings
from typing import Any

from graphparity.base import registry
from graphparity.base.dotted import resolve
from graphparity.base.environment import redacted
from graphparity.base.errors import CouldNotRun, UsageError, unknown
from graphparity.base.limits import require_shallow
from graphparity.base.part import Part
from graphparity.base.schema import from_data

MAX_SPEC_LENGTH = 20_000
_FORM = "write it like name(key=value)+other, and quote it for the shell"


def parse_parts(spec: str) -> tuple[Part, ...]:
    if not isinstance(spec, str) or not spec.strip():
        raise UsageError(f"a mode must be text such as {registry.DEFAULT_MODE!r}, not {reprlib.repr(spec)}")
    if len(spec) > MAX_SPEC_LENGTH:
        raise UsageError(f"a mode may have at most {MAX_SPEC_LENGTH} characters; this one has {len(spec)}")
    try:
        with warnings.catch_warnings(action="ignore"):
            terms = _terms(ast.parse(spec.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UsageError(f"cannot parse the mode {redacted(spec)[:200]!r}; {_FORM}") from None
    return tuple(part for term in terms if (part := _part(term, spec)))


def part_class(name: str) -> type[Part]:
    known = registry.known_parts()
    if name not in known:
        raise unknown("mode", name, [registry.PLAIN, *known])
    try:
        found = resolve(known[name])
    except CouldNotRun as error:
        raise UsageError(f"the mode {name!r} cannot be loaded: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Part)):
        raise UsageError(f"the mode {name!r} is registered as {known[name]}, which is not a Part subclass")
    if not (hasattr(found, "name") and hasattr(found, "stage")):
        raise UsageError(f"the mode {name!r} is {known[name]}, which must set name = {name!r} and a stage")
    return found


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _terms(node.left) + _terms(node.right)
    return [node]


def _part(term: ast.expr, spec: str) -> Part | None:
    call = term if isinstance(term, ast.Call) else ast.Call(term, [], [])
    if not isinstance(call.func, ast.Name):
        raise UsageError(f"cannot parse the mode {redacted(spec)[:200]!r}; {_FORM}")
    name = call.func.id
    if name == registry.PLAIN:
        if call.args or call.keywords:
            raise UsageError(f"{name} takes no arguments; remove them")
        return None
    kind = part_class(name)
    fields = [field for field in dataclasses.fields(kind) if field.init]
    unnamed = [field for field in fields if not field.kw_only and not field.metadata.get("rest")]
    if len(call.args) > min(1, len(unnamed)):
        raise UsageError(f"{name} got too many unnamed arguments; write them as key=value")
    given = [(field.name, node) for field, node in zip(unnamed, call.args, strict=False)]
    given += [(keyword.arg or "**", keyword.value) for keyword in call.keywords]
    arguments: dict[str, Any] = {}
    for key, node in given:
        if key in arguments:
            raise UsageError(f"{name} got {key!r} twice; keep one")
        arguments[key] = _literal(node, f"{name}.{key}")
    # A part that hands its options on to an engine gathers the keys that are not its own.
    if rest := next((field.name for field in fields if field.metadata.get("rest")), None):
        own = {field.name for field in fields} - {rest}
        gathered = {key: arguments.pop(key) for key in list(arguments) if key not in own}
        arguments[rest] = gathered
    for key in arguments.keys() - {field.name for field in fields}:
        raise unknown(f"{name} argument", key, [field.name for field in fields])
    return from_data(kind, arguments, name)


def _literal(node: ast.expr, where: str) -> Any:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        value = NotImplemented
    require_shallow(value, where)
    if not _is_plain(value):
        raise UsageError(
            f'{where} must be a literal such as 4, True, "text" or [1,2]; '
            "put text in double quotes, and the whole mode in single quotes for the shell"
        )
    return value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return tuple not in map(type, value) and all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, int | float):  # Python refuses to print the largest whole numbers
        return abs(value) <= sys.float_info.max
    if isinstance(value, str):  # half of a character could not be parsed back from a result
        return not any("\ud800" <= character <= "\udfff" for character in value)
    return value is None
