"""Write golden files, or check today's numbers against them."""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any

from graphparity.base.errors import UsageError
from graphparity.base.files import require_writable
from graphparity.base.result import write_json
from graphparity.base.text import printable
from graphparity.cli.outputs import add_outputs, require_outputs
from graphparity.cli.progress import show_progress
from graphparity.cli.project_flags import add_project_flags, golden_target, orphan_notes, project_from
from graphparity.config.project import Project
from graphparity.gate.rows import GateResult, worst_exit_code
from graphparity.gate.task import golden_rows
from graphparity.golden.actions import check_golden, update_golden
from graphparity.golden.target import Report, Target
from graphparity.workers.worker import Progress


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    check = actions.add_parser("check", help="compare today's reference and every mode with the files")
    check.set_defaults(action=_check)
    add_project_flags(check)
    add_outputs(check, html=False)
    update = actions.add_parser("update", help="write the files that are missing, stale or regressed")
    update.set_defaults(action=_update)
    add_project_flags(update)
    update.add_argument("--dry-run", action="store_true", help="say what would change, and write nothing")
    update.add_argument("--force", action="store_true", help="write a file even if a mode does not pass")
    update.add_argument("--upgrade", action="store_true", help="give an earlier release's files today's rule")
    update.add_argument("--prune", action="store_true", help="remove golden files that belong to no case")


def run(arguments: argparse.Namespace) -> int:
    project = project_from(arguments)
    entries = project.select(arguments.names)
    targets = [golden_target(project, entry, arguments) for entry in entries if entry.golden]
    if not targets:
        raise UsageError("no case here keeps a golden file; add a [[case]], or remove its golden = false")
    reports: list[Report] = arguments.action(project, targets, arguments)
    counts = Counter(report.outcome for report in reports)
    dry = " (a dry run: nothing was written)" if getattr(arguments, "dry_run", False) else ""
    print(f"\ngolden files: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}{dry}")
    return worst_exit_code(report.exit_code for report in reports)


def _check(project: Project, targets: list[Target[Any]], arguments: argparse.Namespace) -> list[Report]:
    require_outputs(arguments)
    reports = _each(project, targets, check_golden, arguments.quiet)
    notes = tuple(orphan_notes(project))
    for note in notes:
        print(printable(note))
    if arguments.json:
        write_json(arguments.json, GateResult(tuple(row for r in reports for row in golden_rows(r)), notes))
    return reports


def _update(project: Project, targets: list[Target[Any]], arguments: argparse.Namespace) -> list[Report]:
    for target in [] if arguments.dry_run else targets:
        require_writable(project.root / target.path)
    update = partial(
        update_golden, force=arguments.force, dry_run=arguments.dry_run, upgrade=arguments.upgrade
    )
    reports = _each(project, targets, update, arguments.quiet)
    if not arguments.prune:
        for note in orphan_notes(project):
            print(printable(note))
        return reports
    for path in project.orphans():
        if not arguments.dry_run:
            try:
                (project.root / path).unlink(missing_ok=True)  # another run may have got there first
            except OSError as error:
                raise UsageError(f"cannot remove the orphan {path}: {error.strerror}") from None
        print(printable(f"{'would remove' if arguments.dry_run else 'removed'} the orphan {path}"))
    return reports


def _each(
    project: Project,
    targets: list[Target[Any]],
    act: Callable[[Target[Any], Progress], Report],
    quiet: bool,
) -> list[Report]:
    reports = []
    for target in targets:
        with chdir(project.root), show_progress(quiet) as progress:
            reports.append(act(target, progress))
        print(reports[-1], flush=True)
    return reports
