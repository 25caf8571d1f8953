"""What commands show and write: the result on standard output, and files."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from graphparity.base.errors import UsageError
from graphparity.base.files import require_writable
from graphparity.base.result import Result, write_json
from graphparity.reports.html.page import Page, result_page, write_page
from graphparity.reports.retire import retire

_REPORT_FLAGS = ("json", "html", "junit", "markdown")
T = TypeVar("T")


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def add_outputs(parser: argparse.ArgumentParser, html: bool = True) -> None:
    parser.add_argument("--json", metavar="FILE", help="also write the whole result here")
    parser.set_defaults(html=None)
    if html:
        parser.add_argument("--html", metavar="FILE", help="also write a page to look at")


def retire_reports(words: Sequence[str]) -> None:
    """Retire the old reports that a command line names. It is read loosely, since it may yet be refused."""
    if {"-h", "--help", "--version"}.intersection(words):
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*_REPORT_FLAGS, "compare"):  # --compare reads an unfinished result as well
        parser.add_argument(f"--{name}", nargs="?")
    named, rest = parser.parse_known_args(words)
    inputs = [word for word in rest if os.path.isfile(word)]  # noqa: PTH113 - Path raises on a long name
    for path in filter(None, (getattr(named, name) for name in _REPORT_FLAGS)):
        retire(path, inputs)


def require_outputs(
    arguments: argparse.Namespace, *more: str | Path | None, reads: str | Path | Sequence[str] | None = None
) -> None:
    """Check before a long run that each output is writable, and replaces no other output or input."""
    taken = {Path(path).resolve() for path in ([reads] if isinstance(reads, str | Path) else reads or ())}
    for path in filter(None, (arguments.json, arguments.html, *more)):
        require_writable(path)
        if Path(path).is_file() or not Path(path).exists():
            if Path(path).resolve() in taken:
                raise UsageError(f"{path} is named twice, and would be overwritten; name another file")
            taken.add(Path(path).resolve())


def show_result(arguments: argparse.Namespace, result: Result) -> int:
    """Print the result and write its files. Returns the exit code."""
    print(result, flush=True)
    write_outputs(arguments, result, result_page)
    return result.verdict.exit_code


def write_outputs(arguments: argparse.Namespace, result: T, page: Callable[[T], Page]) -> None:
    if arguments.json:
        write_json(arguments.json, result)
    if arguments.html:
        write_page(arguments.html, page(result))
