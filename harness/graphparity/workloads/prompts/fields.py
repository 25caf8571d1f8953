"""Takes each prompt from the fields that the user names, in a JSON object or in a table's row."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from graphparity.base.prompt import ID_FIELDS, MASK, TEMPLATE_FIELDS, VARIABLES, field_hint
from graphparity.base.sizes import MAX_PROMPTS
from graphparity.errors import UsageError

Item = tuple[int, Any]  # the number of its first line, and what stands there

_BETWEEN_PARTS = "\n\n"
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](from|value|role|content)["']\s*:""", re.IGNORECASE)
_SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}


class _Found(NamedTuple):
    name: str
    values: list[Any]  # one, unless two keys differ only in letter case
    beside: dict[str, Any]  # the object that holds it


def field_names(given: object) -> tuple[str, ...]:
    """The names in a `prompt_field`, in lower case."""
    if given is None or given == "":
        return ()
    if not isinstance(given, str) or not all(names := [name.strip().lower() for name in given.split(",")]):
        raise UsageError(
            f'prompt_field must be names with commas between, as "a,b", not {reprlib.repr(given)}'
        )
    return tuple(names)


def named_items(items: Iterable[Item], fields: Sequence[str], path: str | Path) -> Iterator[Item]:
    """Each item's prompt, as data for `as_prompt`. A row may lack a field that another has."""
    rows = [
        (line, item, [_find(item, field) for field in fields])
        for line, item in islice(items, MAX_PROMPTS + 1)
    ]
    unknown = [field for place, field in enumerate(fields) if not any(row[2][place] for row in rows)]
    for line, item, found in rows:
        try:
            if unknown or not any(found):
                raise UsageError(f"there is no field {(unknown or fields)[0]!r}")
            parts = [part for part in found if part and not _is_empty(part.values)]
            yield line, _alone(parts[0]) if len(parts) == 1 else _joined(parts)
        except UsageError as error:
            raise UsageError(f"{path}, line {line}: {error}; {field_hint(item)}") from None


def _find(item: Any, field: str) -> _Found | None:
    """Follow a dotted path through objects and lists. A key may hold dots itself, as in a flattened table."""
    if isinstance(item, list):
        item = {str(place): value for place, value in enumerate(item)}
    if not isinstance(item, Mapping):
        return None
    beside = _lowered(item)
    if field in beside:
        return _Found(
            field, [value for key, value in item.items() if str(key).strip().lower() == field], beside
        )
    holders = (key for key in beside if field.startswith(f"{key}."))
    deeper = (_find(_decoded(beside[key]), field[len(key) + 1 :]) for key in holders)
    return next(filter(None, deeper), None)


def _is_empty(values: list[Any]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in values)


def _joined(parts: list[_Found]) -> str:
    if not parts:
        raise UsageError("the prompt is empty")
    for part in parts:
        if not isinstance(value := _value(part), str):
            raise UsageError(f"only texts can be joined, and {part.name!r} holds {reprlib.repr(value)}")
    return _BETWEEN_PARTS.join(map(_value, parts))


def _alone(part: _Found) -> Any:
    value = _value(part)
    if isinstance(value, str | Mapping):
        return value
    if not isinstance(value, list):
        raise UsageError(f"{part.name!r} holds {reprlib.repr(value)}, which is no text, token ids or chat")
    if value and isinstance(value[0], str):
        raise UsageError(f"{part.name!r} holds several texts, of which {part.name}.0 is the first")
    beside = {
        name: _decoded(part.beside[name])
        for name in (MASK, VARIABLES, *TEMPLATE_FIELDS)
        if not _is_empty([part.beside.get(name)])
    }
    if own_mask := part.beside.get(f"{part.name.removesuffix('ids').removesuffix('input_')}{MASK}"):
        beside[MASK] = _decoded(own_mask)  # as prompt_attention_mask goes with prompt_input_ids
    if value and all(isinstance(message, Mapping) for message in value):
        value = _chat(value, part.beside.get("system"), bool(beside.get("continue_final_message")))
    return {"prompt": value, **beside}


def _value(part: _Found) -> Any:
    if len(part.values) > 1:
        raise UsageError(f"two fields are named {part.name!r}")
    (value,) = part.values
    listed = isinstance(value, str) and (part.name in ID_FIELDS or _CHAT_AS_TEXT.match(value))
    if listed and not isinstance(value := _decoded(value), list):
        raise UsageError(f"{part.name!r} holds no whole JSON list, but {reprlib.repr(value)}")
    return value


def _chat(given: list[Mapping[str, Any]], system: Any, continues: bool) -> list[Mapping[str, Any]]:
    """A data set's conversation, less the answer at its end: that is for the model to write."""
    messages = [*([{"role": "system", "content": system}] if system else []), *map(_message, given)]
    while messages and not continues and str(_lowered(messages[-1]).get("role")).lower() == "assistant":
        messages.pop()
    if not messages:
        raise UsageError("the chat holds only answers")
    return messages


def _message(given: Mapping[str, Any]) -> Mapping[str, Any]:
    match _lowered(given):
        case {"from": str(speaker), "value": content}:
            return {"role": _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker), "content": content}
    return given


def _lowered(item: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in item.items()}


def _decoded(value: Any) -> Any:
    """A table's cell holds a list or an object as text: in JSON, or as pandas prints it."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value
