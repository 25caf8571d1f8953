"""Finds a table's heading: its separator, its names, and the title that may stand above it."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphparity.base.errors import UsageError
from graphparity.base.limits import MAX_FILE_BYTES
from graphparity.base.prompt import listing

_USUAL = ("prompt", "prompts", "text")
_SEPARATORS = ",;\t"
_DECLARATION = re.compile(r'\s*"?sep=([^"\n])', re.IGNORECASE)  # Excel's
_NAME = re.compile(r"(?!\d+$)[^\s?!]*( [^\s?!]+)?")  # of a column: one or two words, and no number
_COUNTERS = ("id", "#", "no", "no.", "nr", "n", "idx", "index", "number", "row")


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
