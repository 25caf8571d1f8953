"""--json and --html, for the commands that have both."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from graphparity.errors import UsageError
from graphparity.files import require_writable
from graphparity.reports.html.page import Page, write_page
from graphparity.reports.json_file import write_json

T = TypeVar("T")


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="also write the whole result here")
    parser.add_argument("--html", metavar="FILE", help="also write a page to look at")


def require_outputs(
    arguments: argparse.Namespace, *more: str | Path | None, reads: str | Path | Sequence[str] | None = None
) -> None:
    """Fail before a long run. No output may replace another, or a file that the command reads."""
    taken = {Path(path).resolve() for path in ([reads] if isinstance(reads, str | Path) else reads or ())}
    for path in filter(None, (arguments.json, arguments.html, *more)):
        require_writable(path)
        if Path(path).is_file() or not Path(path).exists():
            if Path(path).resolve() in taken:
                raise UsageError(f"{path} is named twice, and would be overwritten; name another file")
            taken.add(Path(path).resolve())


def write_outputs(arguments: argparse.Namespace, result: T, page: Callable[[T], Page]) -> None:
    if arguments.json:
        write_json(arguments.json, result)
    if arguments.html:
        write_page(arguments.html, page(result))
