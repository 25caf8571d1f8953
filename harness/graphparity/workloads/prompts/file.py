"""Prompt files: one prompt a line, JSON or a table. What could be read in two ways is refused."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from graphparity.base.errors import UsageError
from graphparity.base.files import LFS_POINTER, read_text
from graphparity.base.limits import MAX_PROMPTS
from graphparity.base.prompt import Prompt, as_prompt
from graphparity.workloads.prompts.fields import Item, field_names, named_items
from graphparity.workloads.prompts.heading import begins_a_table
from graphparity.workloads.prompts.json_file import is_json, json_items
from graphparity.workloads.prompts.table import table_items

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_NOT_READ = (
    *(".yaml", ".yml", ".toml", ".xml", ".rtf"),  # their markup would pass for prompts
    *(".xlsx", ".xls", ".ods", ".docx", ".parquet", ".arrow", ".npy", ".pkl", ".pt", ".gz", ".zst", ".zip"),
)
_CONFLICT = re.compile(r"^<{7} ", re.MULTILINE)
_NUMBERS = re.compile(r"(tensor)?[\[(\s]*\d[\d,\s]*([\])]+,?\s*)?")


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
