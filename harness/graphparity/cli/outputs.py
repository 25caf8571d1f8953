"""What commands show and write: the result on standard output, and reports in files."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from graphparity.base.files import require_writable, write_text
from graphparity.base.words import printable
from graphparity.errors import UsageError
from graphparity.gate.rows import GateResult, GateRow
from graphparity.gate.split import changes_since, read_stored
from graphparity.reports.junit import render_junit
from graphparity.reports.markdown import MAX_BYTES, render_markdown
from graphparity.reports.page import Page, gate_page, result_page, write_page
from graphparity.reports.retire import retire
from graphparity.results.result import Result, write_json
from graphparity.store.baseline import retire_trace

_REPORT_FLAGS = ("json", "html", "junit", "markdown")
_OF_A_MODEL = ("config.", "generation_config.", "adapter_", "tokenizer", "model.", "model-", "vocab.")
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
    if words and words[0] == "record":
        parser.add_argument("-o", "--out", nargs="?")
    named, rest = parser.parse_known_args(words)
    inputs = [word for word in rest if os.path.isfile(word)]  # noqa: PTH113 - Path raises on a long name
    for path in filter(None, (getattr(named, name) for name in _REPORT_FLAGS)):
        retire(path, inputs)
    if trace := getattr(named, "out", None):
        others = (word.removeprefix("--guide=") for word in rest)
        if os.path.realpath(trace) not in map(os.path.realpath, others):
            retire_trace(trace)


def require_outputs(
    arguments: argparse.Namespace, *more: str | Path | None, reads: Iterable[str | Path | None] = ()
) -> None:
    """Check before a long run that each output is writable, and replaces no other output or input."""
    named = (getattr(arguments, name, None) for name in ("prompts", "model"))
    taken = {Path(os.path.realpath(path)) for path in filter(None, (*reads, *named)) if "\0" not in str(path)}
    for path in filter(None, (*(getattr(arguments, name, None) for name in ("json", "html")), *more)):
        require_writable(path)
        if (file := Path(path).resolve()).is_file() or not Path(path).exists():
            if file in taken:
                raise UsageError(f"{path} is named twice, and would be overwritten; name another file")
            if file.name.startswith(_OF_A_MODEL) and Path(path).parent.resolve() in taken:
                raise UsageError(f"{path} belongs to the model, and would be overwritten; name another file")
            taken.add(file)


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


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    add_outputs(parser)
    flag("--junit", metavar="FILE", help="write JUnit XML here")
    flag("--markdown", metavar="FILE", help="write a summary here; GITHUB_STEP_SUMMARY gets one when set")
    flag("--compare", metavar="FILE", help="show what changed against this earlier JSON result")


def prepare_reports(arguments: argparse.Namespace, reads: Iterable[str | Path]) -> list[GateRow] | None:
    """Check the output paths before a long run. Returns the rows of --compare's result, if given."""
    require_outputs(arguments, arguments.junit, arguments.markdown, reads=reads)
    return read_stored(arguments.compare)[1] if arguments.compare else None


def conclude(result: GateResult, before: list[GateRow] | None, arguments: argparse.Namespace) -> int:
    """Print the notes, changes and summary, and write the reports. Returns the exit code."""
    if before is not None and (shard := result.shard):
        before = [row for row in before if shard.cases.get(row.name, shard.index) == shard.index]
    changes = None if before is None else changes_since(before, result.rows)
    for note in result.remarks:
        print(printable(note))
    if changes is not None:
        print("\nAgainst the earlier result:", *(changes or ["nothing changed"]), sep="\n  ")
    print(f"\n{result.summary}", flush=True)
    _write_reports(result, changes, arguments)
    return result.exit_code


def _write_reports(result: GateResult, changes: list[str] | None, arguments: argparse.Namespace) -> None:
    write_outputs(arguments, result, gate_page)
    if arguments.junit:
        write_text(arguments.junit, render_junit(result))
    if arguments.markdown:
        write_text(arguments.markdown, render_markdown(result, changes))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("ab") as file:  # the step may have written some of its own
                file.write(f"\n{render_markdown(result, changes, MAX_BYTES - file.tell() - 1)}".encode())
        except OSError as error:  # as in a container that inherits the variable but not the file
            print(f"graphparity: cannot write GITHUB_STEP_SUMMARY: {error.strerror}", file=sys.stderr)
