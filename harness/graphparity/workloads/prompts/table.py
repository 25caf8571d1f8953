"""Reads prompts from a CSV or TSV table, as a spreadsheet saves one."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from graphparity.base.errors import UsageError
from graphparity.base.limits import MAX_FILE_BYTES, MAX_PROMPTS

_HEADINGS = ("prompt", "prompts", "text")
_SEPARATORS = ",;\t"
_DECLARATION = re.compile(r'\s*"?sep=([^"\n])', re.IGNORECASE)  # Excel's
_NAME = re.compile(r"(?!\d+$)[^\s?!]*( [^\s?!]+)?")  # of a column: one or two words, and no number
_KINDS = ("type", "kind", "format", "modality")  # columns in which "text" is a value
_MOST_TITLE_LINES = 100

Record = tuple[int, list[str]]  # its first line's number, and its cells


@dataclass(frozen=True)
class _Heading:
    names: list[str]
    separator: str

    @property
    def columns(self) -> list[int]:
        return [column for column, name in enumerate(self.names) if name in _HEADINGS]

    @property
    def is_plain(self) -> bool:
        """Whether every cell is a short name, so that a sentence with ", text," in it is no heading."""
        return all(map(_NAME.fullmatch, self.names))


def table_items(text: str, path: str | Path) -> Iterator[tuple[int, str]]:
    """The cells of the prompt column, with line numbers. Lines above its heading are taken as a title."""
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
    records, width = list(islice(_records(lines, heading, number, path), MAX_PROMPTS + 1)), len(heading.names)
    # Some programs end every row with a separator. In one row alone, it may be the end of a prompt.
    trailing = min(width, len(records)) > 1 and all(cells[width:] == [""] for _, cells in records)
    for line, cells in records:
        yield line, _cell(cells[:width] if trailing else cells, heading, f"{path}, line {line}")


def begins_a_table(line: str, next_line: str) -> bool:
    heading = _heading(line, _SEPARATORS)
    if heading is None or not heading.is_plain or heading.names == ["text"]:
        return False
    return len(heading.names) in (1, len(_cells(next_line, heading.separator)))


def _find_heading(lines: list[str], path: str | Path) -> tuple[int, _Heading]:
    declared = _DECLARATION.match("".join(lines))
    usual = "\t,;" if Path(path).suffix.lower() == ".tsv" else _SEPARATORS
    filled = [(n, line) for n, line in enumerate(lines, start=1) if line.strip(f"{_SEPARATORS} \n")]
    headings = [_heading(line, declared[1] if declared else usual) for _, line in filled]
    for place, heading in enumerate(headings):
        if heading is None:
            continue
        below = [line for _, line in filled[place + 1 : place + 3]]
        if list(filter(None, heading.names)) == ["prompts"] and len(below) == 2 and begins_a_table(*below):
            continue  # a title
        if place and _is_a_row(heading, _cells(filled[place - 1][1], heading.separator)):
            break
        return filled[place][0], heading
    raise UsageError(f"{path} has no column headed 'prompt' or 'text'; add that heading")


def _is_a_row(heading: _Heading, above: list[str]) -> bool:
    """Whether a seeming heading is really a data row that holds the word "text", under other headings."""
    if "text" not in heading.names or not 1 < len(heading.names) == len(list(filter(None, above))):
        return False
    return not heading.is_plain or above[heading.names.index("text")].endswith(_KINDS)


def _heading(line: str, separators: str) -> _Heading | None:
    if not any(word in line.lower() for word in _HEADINGS):
        return None
    for separator in sorted(separators, key=line.count, reverse=True):
        heading = _Heading(_cells(line, separator), separator)
        if heading.columns:
            return heading
    return None


def _cells(line: str, separator: str) -> list[str]:
    csv.field_size_limit(MAX_FILE_BYTES)
    cells = next(csv.reader([line.replace("\n", " ")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _records(lines: Iterator[str], heading: _Heading, before: int, path: str | Path) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=heading.separator, skipinitialspace=True, strict=True)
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
    repeated = prompt.strip().lower() in ("prompt", names[column])
    if repeated or (len(names) == 1 and begins_a_table(prompt, prompt)):
        raise UsageError(f"{where}: this looks like a second heading; keep one")
    return prompt
