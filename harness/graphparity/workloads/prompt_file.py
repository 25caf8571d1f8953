"""Prompt files: one prompt a line, a JSON list, JSON Lines or a table."""

import json
import reprlib
from pathlib import Path
from typing import Any

from graphparity.case import Prompt
from graphparity.errors import UsageError
from graphparity.files import read_text
from graphparity.workloads.prompt_table import read_table

_PROMPT_FIELDS = ("prompt", "text", "prompt_token_ids", "input_ids")


def read_prompts(path: str | Path) -> tuple[Prompt, ...]:
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise UsageError(f"{path} is empty; write one prompt a line")
    match Path(path).suffix.lower():
        case ".json":
            items = _parse(text, path, first_line=1)
            if not isinstance(items, list):
                raise UsageError(f"{path} must hold a JSON list of prompts")
            return tuple(_prompt(item, f"{path}, item {n}") for n, item in enumerate(items, start=1))
        case ".jsonl" | ".ndjson":
            return tuple(_prompt(_parse(line, path, n), f"{path}, line {n}") for n, line in lines)
        case ".csv" | ".tsv":
            return read_table(text, path)
    return tuple(line for _, line in lines)


def _parse(text: str, path: str | Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path}, line {first_line}: the JSON is too deep or too large") from None


def _prompt(item: Any, where: str) -> Prompt:
    if isinstance(item, dict):
        found = [value for key, value in item.items() if key.strip().lower() in _PROMPT_FIELDS]
        if len(found) != 1:
            raise UsageError(f"{where}: give exactly one of the fields {', '.join(_PROMPT_FIELDS)}")
        item = found[0]
    if item in ("", []):
        raise UsageError(f"{where}: the prompt is empty; give it at least one token, or remove it")
    if isinstance(item, str):
        return item
    if isinstance(item, list) and all(type(token) is int for token in item):
        return tuple(item)
    raise UsageError(f"{where}: a prompt is text or a list of token ids, not {reprlib.repr(item)}")
