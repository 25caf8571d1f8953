"""Prompts in a table, as a spreadsheet saves one."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from graphparity.errors import UsageError
from graphparity.files import MAX_FILE_BYTES

_HEADINGS = ("prompt", "prompts", "text")
_SEPARATORS = ",;\t"

Record = tuple[int, list[str]]  # its first line's number, and its cells


def read_table(text: str, path: str | Path) -> tuple[str, ...]:
    """The column under the first heading that names one. Whatever stands above it is a title."""
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        separator = max(_SEPARATORS, key=line.count) if Path(path).suffix.lower() == ".csv" else "\t"
        cells = [
            cell.strip().lower()
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]
        if columns := [column for column, cell in enumerate(cells) if cell in _HEADINGS]:
            if len(columns) > 1:
                raise UsageError(f"{path}, line {number}: two columns could hold the prompts; rename one")
            records = _records("\n".join(lines[number:]), separator, number, path)
            return tuple(_cell(record, columns[0], len(cells), path) for record in records)
    raise UsageError(f"{path} has no column headed 'prompt' or 'text'; add that heading")


def _records(body: str, separator: str, lines_before: int, path: str | Path) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = lines_before + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f"{path}, line {line}: {error}; close the quote, or double it") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield line, cells


def _cell(record: Record, column: int, width: int, path: str | Path) -> str:
    line, cells = record
    # An unquoted separator inside a prompt would otherwise cut it short.
    if len(cells) < width or any(cells[width:]):
        raise UsageError(
            f"{path}, line {line}: it has {len(cells)} cells and the heading has {width}; "
            "put a prompt that holds the separator in double quotes"
        )
    if not cells[column].strip():
        raise UsageError(f"{path}, line {line}: the prompt is empty; write one, or remove the row")
    return cells[column]
