"""Reads prompts from a CSV or TSV table, as a spreadsheet saves one."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphparity.base.errors import UsageError
from graphparity.base.limits import MAX_PROMPTS
from graphparity.base.prompt import listing
from graphparity.workloads.prompts.fields import Item, named_items
from graphparity.workloads.prompts.heading import Heading, begins_a_table, find_heading

_MOST_TITLE_LINES = 100
_THOUSANDS = re.compile(r"000|\d{3} ")  # what follows the comma in "1,000" or "2,500 miles"
_QUOTE_IT = "put a prompt that holds the separator in double quotes"


class _Record(NamedTuple):
    line: int  # the number of its first
    cells: list[str]
    written: list[str]  # its lines


def table_items(text: str, path: str | Path, fields: Sequence[str]) -> Iterator[Item]:
    """The prompts in these columns, or else in the usual one. Lines above the heading are a title."""
    lines = io.StringIO(text).readlines()
    number, heading = find_heading(lines[:_MOST_TITLE_LINES], path, fields)
    chosen = [heading.names[column] for column in heading.columns]
    if len(chosen) > (len(set(chosen)) if fields else 1):
        raise UsageError(
            f"{path}, line {number}: two columns could hold the prompts; it has {listing(heading.names)}; "
            "rename one, or choose with --prompt-field"
        )
    records, width = list(islice(_records(lines, heading, number, path), MAX_PROMPTS + 1)), len(heading.names)
    # Some programs end every row with a separator. In one row alone, it may be the end of a prompt.
    if min(width, len(records)) > 1 and all(record.cells[width:] == [""] for record in records):
        records = [record._replace(cells=record.cells[:width]) for record in records]
    spaced = f"{heading.separator} " in lines[number - 1]
    for record in records:
        if problem := _swallowed_rows(record, heading) or _cut_short(record, heading, spaced):
            raise UsageError(f"{path}, line {record.line}: {problem}")
        if _repeats(record.cells, heading):
            raise UsageError(f"{path}, line {record.line}: this looks like a second heading; keep one")
    rows = ((record.line, dict(zip(heading.names, record.cells, strict=True))) for record in records)
    return named_items(rows, fields or chosen, path)


def _records(lines: list[str], heading: Heading, before: int, path: str | Path) -> Iterator[_Record]:
    reader = csv.reader(lines[before:], delimiter=heading.separator, skipinitialspace=True, strict=True)
    while True:
        start = before + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f"{path}, line {start + 1}: {error}; close the quote, or double it") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield _Record(start + 1, cells, lines[start : before + reader.line_num])


def _swallowed_rows(record: _Record, heading: Heading) -> str | None:
    """Two stray quotes join the rows between them into one cell, whose lines still look like rows."""
    ends = [line.split(heading.separator) for line in (record.written[0], record.written[-1])]
    if len(record.written) == 1 or any(len(cells) < len(heading.names) for cells in ends):
        return None
    # Prose has commas, so there only a row's number gives it away. Code begins its lines with tabs.
    if all(cells[0] if heading.separator == "\t" else cells[0].isdecimal() for cells in ends):
        return (
            f"a quote here joins the rows down to line {record.line + len(record.written) - 1} into one; "
            'write a stray quote as """ and close its cell, or save the prompts as JSON'
        )
    return None


def _cut_short(record: _Record, heading: Heading, spaced: bool) -> str | None:
    """An unquoted separator cuts a prompt short. The cells' count hides it if the row omits its last."""
    cells, names, last = record.cells, heading.names, heading.columns[-1]
    if len(cells) != len(names):
        return f"it has {len(cells)} cells and the heading has {len(names)}; {_QUOTE_IT}"
    if any(cells[last + 1 :]) and not any(names[last + 1 :]):
        return f"a cell after the prompt has no heading; give it one, or {_QUOTE_IT}"
    for column in heading.columns if heading.separator != "\t" else ():
        prompt, after = cells[column], "".join(cells[column + 1 : column + 2])
        in_a_number = prompt[-1:].isdecimal() and _THOUSANDS.match(after)
        seam = prompt + heading.separator + (after if in_a_number else " ")
        if prompt and after and (in_a_number or not spaced) and seam in "".join(record.written):
            return (
                f"{after[:30]!r} could be the rest of the prompt, or its {names[column + 1]!r}; "
                "put the prompt in double quotes"
            )
    return None


def _repeats(cells: list[str], heading: Heading) -> bool:
    if len(cells) == 1 and begins_a_table(cells[0], cells[0]):
        return True
    return all(cells[at].strip().lower() in ("prompt", heading.names[at]) for at in heading.columns)
