"""Prompts in a table, as a spreadsheet saves one."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from graphparity.errors import UsageError
from graphparity.limits import MAX_FILE_BYTES

_HEADINGS = ("prompt", "prompts", "text")
_SEPARATORS = ",;\t"
_DECLARATION = re.compile(r'\s*"?sep=([^"\n])', re.IGNORECASE)  # Excel's
_QUOTED_AFTER_SPACE = re.compile(r' +".*"')
_MOST_TITLE_LINES = 100

Record = tuple[int, list[str]]  # its first line's number, and its cells


@dataclass(frozen=True)
class _Heading:
    names: list[str]
    separator: str
    padded: bool  # a space follows its separators, so those in the rows are no part of the prompts

    @property
    def columns(self) -> list[int]:
        return [column for column, name in enumerate(self.names) if name in _HEADINGS]


def table_items(text: str, path: str | Path) -> Iterator[tuple[int, str]]:
    """The column under the first heading that names one. Whatever stands above it is a title."""
    lines = io.StringIO(text)
    opening = list(islice(lines, _MOST_TITLE_LINES))
    number, heading = _find_heading(opening, path)
    if any(line.startswith("```") for line in opening[:number]):  # the closing one would pass for a prompt
        raise UsageError(
            f"{path}, line {number}: the table is inside a Markdown fence; remove both ``` lines"
        )
    if len(heading.columns) > 1:
        raise UsageError(f"{path}, line {number}: two columns could hold the prompts; rename one")
    lines.seek(sum(map(len, opening[:number])))
    for line, cells in _records(lines, heading, number, path):
        yield line, _cell(cells, heading, f"{path}, line {line}")


def is_plain_heading(line: str) -> bool:
    """Nothing but short names, so that a sentence with ", text," in it is none."""
    heading = _heading(line, _SEPARATORS)
    return heading is not None and all(len(name.split()) <= 2 for name in heading.names)


def _find_heading(lines: list[str], path: str | Path) -> tuple[int, _Heading]:
    declared = _DECLARATION.match("".join(lines))
    usual = "\t,;" if Path(path).suffix.lower() == ".tsv" else _SEPARATORS
    filled = [(n, line) for n, line in enumerate(lines, start=1) if line.strip(f"{_SEPARATORS} \n")]
    headings = [_heading(line, declared[1] if declared else usual) for _, line in filled]
    for place, heading in enumerate(headings):
        if heading is None:
            continue
        named = list(filter(None, heading.names))
        if named == ["prompts"] and any(headings[place + 1 : place + 2]):
            continue  # a title
        above = _cells(filled[place - 1][1], heading.separator) if place else []
        if "text" in named and 1 < len(named) == len(list(filter(None, above))):
            break  # a row with the word in it, under other headings
        return filled[place][0], heading
    raise UsageError(f"{path} has no column headed 'prompt' or 'text'; add that heading")


def _heading(line: str, separators: str) -> _Heading | None:
    if not any(word in line.lower() for word in _HEADINGS):
        return None
    for separator in sorted(separators, key=line.count, reverse=True):
        heading = _Heading(_cells(line, separator), separator, f"{separator} " in line)
        if heading.columns:
            return heading
    return None


def _cells(line: str, separator: str) -> list[str]:
    csv.field_size_limit(MAX_FILE_BYTES)
    cells = next(csv.reader([line.replace("\n", " ")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _records(lines: Iterator[str], heading: _Heading, before: int, path: str | Path) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=heading.separator, skipinitialspace=heading.padded, strict=True)
    while True:
        line = before + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f"{path}, line {line}: {error}; close the quote, or double it") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield line, cells


def _cell(cells: list[str], heading: _Heading, where: str) -> str:
    # An unquoted separator inside a prompt, or at its end, would otherwise cut it short.
    quote = "put a prompt that holds the separator in double quotes"
    names, (column,) = heading.names, heading.columns
    if len(cells) != len(names):
        raise UsageError(f"{where}: it has {len(cells)} cells and the heading has {len(names)}; {quote}")
    if any(cells[column + 1 :]) and not any(names[column + 1 :]):
        raise UsageError(f"{where}: a cell after the prompt has no heading; give it one, or {quote}")
    prompt = cells[column]
    if not prompt.strip():
        raise UsageError(f"{where}: the prompt is empty; write one, or remove the row")
    if _QUOTED_AFTER_SPACE.fullmatch(prompt):
        raise UsageError(f"{where}: a space before the quote makes it part of the prompt; remove the space")
    repeated = prompt.strip().lower() in ("prompt", names[column])
    if repeated or (len(names) == 1 and prompt != "text" and is_plain_heading(prompt)):
        raise UsageError(f"{where}: this looks like a second heading; keep one")
    return prompt
