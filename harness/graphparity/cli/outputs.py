"""What commands show and write: progress on standard error, the result on standard output, and files."""

import argparse
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from graphparity.base.errors import UsageError
from graphparity.base.files import require_writable
from graphparity.base.result import Result, write_json
from graphparity.base.text import printable
from graphparity.reports.html.page import Page, result_page, write_page
from graphparity.reports.retire import retire
from graphparity.workers.worker import Progress, silent

_LOG_INTERVAL = 10.0
_REPORT_FLAGS = ("json", "html", "junit", "markdown")
T = TypeVar("T")


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


@contextmanager
def show_progress(quiet: bool) -> Iterator[Progress]:
    """Show progress: one changing line on a terminal; in a log, a line per activity every few seconds."""
    started, live = time.monotonic(), sys.stderr.isatty()
    last_shown: dict[str, float] = {}  # by activity, since sides that run together take turns to speak

    def show(message: str) -> None:
        now, activity = time.monotonic(), message.translate(dict.fromkeys(b"0123456789"))
        line = f"[{now - started:4.0f}s] {printable(message)}"
        if live:
            print(
                f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        elif now - last_shown.get(activity, -math.inf) > _LOG_INTERVAL:
            print(f"{line}\n", end="", file=sys.stderr, flush=True)  # one write, so that lines do not mix
            last_shown[activity] = now

    try:
        yield silent if quiet else show
    finally:
        if live and not quiet:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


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
