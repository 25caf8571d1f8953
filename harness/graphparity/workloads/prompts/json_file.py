"""Prompts as one JSON list or as JSON Lines. The content says which, since people mix up the suffixes."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from graphparity.base.errors import UsageError
from graphparity.base.limits import MAX_PROMPTS, too_deep
from graphparity.base.prompt import FIELDS, MASK, is_message, names_of

Value = tuple[int, Any]  # where it begins, and what it is

_NEXT = re.compile(r"\S")
_NEXT_ITEM = re.compile(r"[^\s,]")
_END_OF_LINE = re.compile(r"[^\S\n]*(\n|$)")
_BRACKET_ALONE = re.compile(r'\s*[\[{]\s*\n\s*["{\[]')
_LINE_WITH_NO_OBJECT = re.compile(r"^[^\S\n]*[^\s{]", re.MULTILINE)
_READ_KEYS = {*FIELDS, MASK, "prompts", "body", "role", "content", "from", "value"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        for key, times in Counter(key for key, _ in pairs).items():
            if times > 1 and key.lower() in _READ_KEYS:
                raise UsageError(f"the key {key!r} stands twice in one object; keep one")
    return made


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode


def is_json(text: str) -> bool:
    """Whether a file without a JSON suffix holds JSON. Prompts that only look like JSON stay text."""
    if _BRACKET_ALONE.match(text):
        return True
    values: list[Any] = []
    try:
        values.extend(value for _, value in islice(_documents(text, ""), MAX_PROMPTS))
    except UsageError:  # JSON Lines with a damaged line are still that
        return bool(values) and all(map(_has_fields, values)) and not _LINE_WITH_NO_OBJECT.search(text)
    if len(values) == 1 and isinstance(values[0], list):
        return not all(isinstance(item, int | float) for item in values[0])
    return all(map(_has_fields, values))


def _has_fields(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def json_items(text: str, path: str | Path) -> Iterator[tuple[int, Any]]:
    """Each prompt's data, with the number of its first line."""
    documents = _documents(text, path)
    first = list(islice(documents, 2))
    values = _within(text, *first[0], path) if len(first) == 1 else chain(first, documents)
    line, counted = 1, 0
    for start, value in values:
        line, counted = line + text.count("\n", counted, start), start
        yield line, value


def _within(text: str, start: int, value: Any, path: str | Path) -> Iterator[Value]:
    """The prompts in a file's only JSON value: a list of them, unless it can only be one prompt."""
    if isinstance(value, dict) and names_of(value) & {"prompts", *FIELDS} == {"prompts"}:
        return _under_prompts(text, start, path)
    if not isinstance(value, list):
        return iter([(start, value)])
    one_line = Path(path).suffix.lower() != ".json" and "\n" not in text.strip()
    if one_line and value and (isinstance(value[0], int | float) or is_message(value[0])):
        return iter([(start, value)])
    return _elements(text, start)


def _under_prompts(text: str, start: int, path: str | Path) -> Iterator[Value]:
    members = _elements(text, start)
    found = [held for (_, key), held in zip(members, members, strict=True) if "prompts" in names_of([key])]
    if len(found) > 1 or not isinstance(found[0][1], list):
        raise UsageError(f"{path}, line {_line(text, found[-1][0])}: 'prompts' must be one list")
    return _elements(text, found[0][0])


def _elements(text: str, start: int) -> Iterator[Value]:
    """The items, with offsets, of a list that is known to parse; for an object, keys and values in turn."""
    at = start + 1
    while (found := _NEXT_ITEM.search(text, at)) and found[0] not in "]}":
        at = found.end()
        if found[0] != ":":
            value, at = _decode(text, found.start())
            yield found.start(), value


def _documents(text: str, path: str | Path) -> Iterator[Value]:
    text, at = text.rstrip(), 0
    while found := _NEXT.search(text, at):
        value, at = _document(text, found.start(), path)
        if not _END_OF_LINE.match(text, at):
            raise UsageError(f"{path}, line {_line(text, at)}: not JSON (more follows the value); correct it")
        yield found.start(), value


def _document(text: str, start: int, path: str | Path) -> tuple[Any, int]:
    try:
        return _decode(text, start)
    except json.JSONDecodeError as error:
        # A line that was cut short is noticed only on the next.
        cut = error.colno == 1 and error.lineno == _line(text, start) + 1 and text[error.pos] == text[start]
        cause = "the line ends too soon" if cut else error.msg.removesuffix(" at").removesuffix(" starting")
        raise UsageError(f"{path}, line {error.lineno - cut}: not JSON ({cause}); correct it") from None
    except RecursionError:
        raise too_deep(f"{path}, line {_line(text, start)}") from None
    except ValueError as error:
        cause = str(error) if isinstance(error, UsageError) else "a number is too large; correct it"
        raise UsageError(f"{path}, line {_line(text, start)}: {cause}") from None


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1
