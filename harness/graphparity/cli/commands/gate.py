"""Run every case in the config, and the golden files, for one exit code."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from graphparity.baseline import Baselines
from graphparity.cli.console import show_progress
from graphparity.cli.outputs import add_outputs, require_outputs, write_outputs
from graphparity.cli.project_flags import add_project_flags, golden_target, orphan_notes, project_from
from graphparity.config.project import Project
from graphparity.files import write_text
from graphparity.gate import earlier
from graphparity.gate.rows import GateResult, Row
from graphparity.gate.run import run_entry, skipped_if_unavailable
from graphparity.reports.html.page import gate_page
from graphparity.reports.junit import render_junit
from graphparity.reports.markdown import MAX_BYTES, render_markdown
from graphparity.reports.text import printable

_NO_GOLDENS = "no golden file was checked; `graphparity golden update` writes them"


def configure(parser: argparse.ArgumentParser) -> None:
    add_project_flags(parser)
    flag = parser.add_argument
    add_outputs(parser)
    flag("--junit", metavar="FILE", help="write JUnit XML here")
    flag("--markdown", metavar="FILE", help="write a summary here; GITHUB_STEP_SUMMARY gets one when set")
    flag("--compare", metavar="FILE", help="show what changed against this earlier JSON result")
    flag("--skip-unavailable", action="store_true", help="skip a check that lacks a device or a package")


def run(arguments: argparse.Namespace) -> int:
    project = project_from(arguments)
    require_outputs(arguments, arguments.junit, arguments.markdown)
    before = earlier.read_rows(arguments.compare) if arguments.compare else None
    with chdir(project.root):
        rows = tuple(_run_and_print(project, arguments))
    result = GateResult(rows, tuple(orphan_notes(project)) if project.keeps_goldens else (_NO_GOLDENS,))
    changes = None if before is None else earlier.changes(before, rows)
    for note in result.notes:
        print(printable(note))
    if changes is not None:
        print("\nAgainst the earlier result:", *(changes or ["nothing changed"]), sep="\n  ")
    print(f"\n{result.summary}", flush=True)
    _write_reports(result, changes, arguments)
    return result.exit_code


def _run_and_print(project: Project, arguments: argparse.Namespace) -> Iterator[Row]:
    """Case by case, so that the log of a cancelled job still holds what was finished."""
    baselines = Baselines()
    for entry in project.select(arguments.names):
        target = golden_target(project, entry, arguments) if project.keeps_goldens and entry.golden else None
        with show_progress(arguments.quiet) as progress:
            rows = list(run_entry(entry, target, baselines, progress))
        for row in map(skipped_if_unavailable, rows) if arguments.skip_unavailable else rows:
            print(row, flush=True)
            yield row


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
