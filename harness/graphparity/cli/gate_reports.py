"""How a gate's result is shown and written, whether it was run or merged."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from graphparity.base.files import write_text
from graphparity.base.text import printable
from graphparity.cli.outputs import add_outputs, require_outputs, write_outputs
from graphparity.gate import stored
from graphparity.gate.rows import GateResult, Row
from graphparity.reports.html.page import gate_page
from graphparity.reports.junit import render_junit
from graphparity.reports.markdown import MAX_BYTES, render_markdown


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    add_outputs(parser)
    flag("--junit", metavar="FILE", help="write JUnit XML here")
    flag("--markdown", metavar="FILE", help="write a summary here; GITHUB_STEP_SUMMARY gets one when set")
    flag("--compare", metavar="FILE", help="show what changed against this earlier JSON result")


def prepare_reports(arguments: argparse.Namespace, reads: Sequence[str] = ()) -> list[Row] | None:
    """Check the output paths before a long run. Returns the rows of --compare's result, if given."""
    require_outputs(arguments, arguments.junit, arguments.markdown, reads=reads)
    return stored.read_stored(arguments.compare)[1] if arguments.compare else None


def conclude(result: GateResult, before: list[Row] | None, arguments: argparse.Namespace) -> int:
    """Print the notes, changes and summary, and write the reports. Returns the exit code."""
    if before is not None and (shard := result.shard):
        before = [row for row in before if shard.cases.get(row.name, shard.index) == shard.index]
    changes = None if before is None else stored.changes(before, result.rows)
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
