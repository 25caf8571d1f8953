"""Prompt files: one prompt a line, JSON or a table. What could be read in two ways is refused."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from graphparity.base.files import LFS_POINTER, read_text
from graphparity.base.prompt import FIELDS, MASK, Prompt, as_prompt, is_message, names_of
from graphparity.base.sizes import MAX_PROMPTS, too_deep
from graphparity.errors import UsageError
from graphparity.workloads.prompts.fields import Item, field_names, named_items
from graphparity.workloads.prompts.table import begins_a_table, table_items

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_NOT_READ = (
    *(".yaml", ".yml", ".toml", ".xml", ".rtf"),  # their markup would pass for prompts
    *(".xlsx", ".xls", ".ods", ".docx", ".parquet", ".arrow", ".npy", ".pkl", ".pt", ".gz", ".zst", ".zip"),
)
_CONFLICT = re.compile(r"^<{7} ", re.MULTILINE)
_NUMBERS = re.compile(r"(tensor)?[\[(\s]*\d[\d,\s]*([\])]+,?\s*)?")

JsonValue = tuple[int, Any]  # where it begins, and what it is

_NEXT = re.compile(r"\S")
_NEXT_ITEM = re.compile(r"[^\s,]")
_END_OF_LINE = re.compile(r"[^\S\n]*(\n|$)")
_BRACKET_ALONE = re.compile(r'\s*[\[{]\s*\n\s*["{\[]')
_LINE_WITH_NO_OBJECT = re.compile(r"^[^\S\n]*[^\s{]", re.MULTILINE)
_READ_KEYS = {*FIELDS, MASK, "prompts", "body", "role", "content", "from", "value"}


def read_prompts(path: str | Path, field: str | None = None) -> tuple[Prompt, ...]:
    """`field` names the fields or columns that hold a prompt, with commas between."""
    if (suffix := Path(path).suffix.lower()) in _NOT_READ:
        raise UsageError(f"{path}: {suffix} files are not read; save the prompts as text, JSON or CSV")
    items = list(islice(_items(read_text(path), path, suffix, field_names(field)), MAX_PROMPTS + 1))
    if not items:
        raise UsageError(f"{path} is empty of prompts; write at least one")
    if len(items) > MAX_PROMPTS:
        raise UsageError(f"{path} is over the limit of {MAX_PROMPTS:,} prompts; split it")
    return tuple(as_prompt(item, f"{path}, line {line}") for line, item in items)


def _items(text: str, path: str | Path, suffix: str, fields: tuple[str, ...]) -> Iterator[Item]:
    if text.startswith(LFS_POINTER):
        raise UsageError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if suffix not in _TABLES and (suffix in _JSON or is_json(text)):
        return named_items(json_items(text, path), fields, path) if fields else json_items(text, path)
    as_table = suffix in _TABLES or fields
    items = list(islice(table_items(text, path, fields) if as_table else _lines(text, path), MAX_PROMPTS + 1))
    if _are_token_ids([item for _, item in items]):
        raise UsageError(
            f"{path}, line {items[0][0]}: these prompts look like token ids, and would be read as text; "
            'write each as {"input_ids": [1, 2]}, or as {"text": "1, 2"}, in a .jsonl file'
        )
    return iter(items)


def _are_token_ids(prompts: list[object]) -> bool:
    """Whether every prompt is a list of numbers. One short list, or one count such as 1, 2, 3, is text."""
    texts = [prompt for prompt in prompts if isinstance(prompt, str) and _NUMBERS.fullmatch(prompt)]
    if not texts or len(texts) < len(prompts):
        return False
    longest, listed = max(len(re.findall(r"\d+", text)) for text in texts), "[" in texts[0]
    return (listed or longest > 2) if len(texts) > 1 else (listed and longest > 2)


def _lines(text: str, path: str | Path) -> Iterator[Item]:
    """One prompt for each line. Only a newline ends a line: a form feed or U+2028 is part of the prompt."""
    if (marker := _CONFLICT.search(text)) and "\n>>>>>>> " in text:
        number = text.count("\n", 0, marker.start()) + 1
        raise UsageError(f"{path}, line {number}: it holds merge-conflict markers; finish the merge")
    lines = ((n, line.removesuffix("\n")) for n, line in enumerate(io.StringIO(text), 1) if line.strip())
    first = list(islice(lines, 2))
    if len(first) == 2 and begins_a_table(first[0][1], first[1][1]):
        raise UsageError(
            f"{path}, line {first[0][0]}: this looks like a table's heading; "
            "name the file .csv or .tsv, or remove the line"
        )
    yield from first
    yield from lines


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


def _within(text: str, start: int, value: Any, path: str | Path) -> Iterator[JsonValue]:
    """The prompts in a file's only JSON value: a list of them, unless it can only be one prompt."""
    if isinstance(value, dict) and names_of(value) & {"prompts", *FIELDS} == {"prompts"}:
        return _under_prompts(text, start, path)
    if not isinstance(value, list):
        return iter([(start, value)])
    one_line = Path(path).suffix.lower() != ".json" and "\n" not in text.strip()
    if one_line and value and (isinstance(value[0], int | float) or is_message(value[0])):
        return iter([(start, value)])
    return _elements(text, start)


def _under_prompts(text: str, start: int, path: str | Path) -> Iterator[JsonValue]:
    members = _elements(text, start)
    found = [held for (_, key), held in zip(members, members, strict=True) if "prompts" in names_of([key])]
    if len(found) > 1 or not isinstance(found[0][1], list):
        raise UsageError(f"{path}, line {_line(text, found[-1][0])}: 'prompts' must be one list")
    return _elements(text, found[0][0])


def _elements(text: str, start: int) -> Iterator[JsonValue]:
    """The items, with offsets, of a list that is known to parse; for an object, keys and values in turn."""
    at = start + 1
    while (found := _NEXT_ITEM.search(text, at)) and found[0] not in "]}":
        at = found.end()
        if found[0] != ":":
            value, at = _decode(text, found.start())
            yield found.start(), value


def _documents(text: str, path: str | Path) -> Iterator[JsonValue]:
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
