"""Prompts in a table: its separator, its heading, the title that may stand above that, and its rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphparity.base.prompt import listing
from graphparity.base.sizes import MAX_FILE_BYTES, MAX_PROMPTS
from graphparity.errors import UsageError
from graphparity.workloads.prompts.fields import Item, named_items

_USUAL = ("prompt", "prompts", "text")
_SEPARATORS = ",;\t"
_DECLARATION = re.compile(r'\s*"?sep=([^"\n])', re.IGNORECASE)  # Excel's
_NAME = re.compile(r"(?!\d+$)[^\s?!]*( [^\s?!]+)?")  # of a column: one or two words, and no number
_COUNTERS = ("id", "#", "no", "no.", "nr", "n", "idx", "index", "number", "row")

_MOST_TITLE_LINES = 100
_THOUSANDS = re.compile(r"000|\d{3} ")  # what follows the comma in "1,000" or "2,500 miles"
_QUOTE_IT = "put a prompt that holds the separator in double quotes"


@dataclass(frozen=True)
class Heading:
    names: list[str]
    separator: str
    columns: list[int]  # those that hold the prompt

    @property
    def is_plain(self) -> bool:
        """Whether every cell is a short name, so that a sentence with ", text," in it is no heading."""
        return all(map(_NAME.fullmatch, self.names))


def find_heading(lines: list[str], path: str | Path, fields: Sequence[str]) -> tuple[int, Heading]:
    """The heading that has one of `fields`, or else a usual name, and the number of its line."""
    declared = _DECLARATION.match("".join(lines))
    usual = "\t,;" if Path(path).suffix.lower() == ".tsv" else _SEPARATORS
    separators = declared[1] if declared else usual
    filled = [(n, line) for n, line in enumerate(lines, start=1) if line.strip(f"{_SEPARATORS} \n")]
    filled, aside = filled[bool(declared) :], ""
    texts = [line for _, line in filled]
    for place, (number, line) in enumerate(filled):
        if (heading := _heading(line, separators, fields)) is None:
            continue
        below = texts[place + 1 : place + 3]
        if list(filter(None, heading.names)) == ["prompts"] and len(below) == 2 and begins_a_table(*below):
            continue  # a title
        if any(text.startswith("```") for text in texts[:place]):  # the closing one would pass for a prompt
            raise UsageError(
                f"{path}, line {number}: the table is inside a Markdown fence; remove both ``` lines"
            )
        if not place or _is_title(texts[:place], heading, set_apart=number - filled[place - 1][0] > 1):
            return number, heading
        aside = f", or if line {number} is the heading, remove the lines above it"
        break
    wanted = " or ".join(map(repr, fields or ("prompt", "text")))
    raise UsageError(
        f"{path} has no column headed {wanted}; it has {listing(_likely_names(texts, separators))}; "
        f"choose with --prompt-field{aside}"
    )


def begins_a_table(line: str, next_line: str) -> bool:
    heading = _heading(line, _SEPARATORS, ())
    if heading is None or not heading.is_plain or heading.names == ["text"]:
        return False
    return len(heading.names) in (1, len(_cells(next_line, heading.separator)))


def _is_title(above: list[str], heading: Heading, set_apart: bool) -> bool:
    """Whether these lines are a title. If they begin the table, the seeming heading is one of its rows."""
    if sum(line.count('"') for line in above) % 2:  # it is a line inside a quoted cell
        return False
    rows, names = [_cells(line, heading.separator) for line in above], list(filter(None, heading.names))
    if len(heading.names) == 1:
        first = " ".join(rows[0])
        reads_as_title = first in _USUAL or not _NAME.fullmatch(first) or "prompt" in first
        return set_apart or (names != ["text"] and reads_as_title)
    widest = max(len(list(filter(None, row))) for row in rows)
    if not heading.is_plain:
        return widest < 2
    return widest < max(len(names), 2) or heading.names[0] in _COUNTERS


def _heading(line: str, separators: str, fields: Sequence[str]) -> Heading | None:
    if not any(field.partition(".")[0] in line.lower() for field in fields or _USUAL):
        return None
    for separator in sorted(separators, key=line.count, reverse=True):
        names = _cells(line, separator)
        if columns := [column for column, name in enumerate(names) if _is_wanted(name, fields)]:
            return Heading(names, separator, columns)
    return None


def _is_wanted(name: str, fields: Sequence[str]) -> bool:
    return any(f"{field}.".startswith(f"{name}.") for field in fields) if fields else name in _USUAL


def _likely_names(lines: list[str], separators: str) -> list[str]:
    """For a refusal: the first line that has several cells, or else the first line."""
    rows = [list(filter(None, _cells(line, max(separators, key=line.count)))) for line in lines]
    several = (row for row in rows if len(row) > 1 and all(map(_NAME.fullmatch, row)))
    return next(several, rows[0]) if rows and len(rows[0]) < 2 else next(iter(rows), [])


def _cells(line: str, separator: str) -> list[str]:
    csv.field_size_limit(MAX_FILE_BYTES)
    cells = next(csv.reader([line.replace("\n", " ")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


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
