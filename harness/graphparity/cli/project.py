"""The commands that work on a project's config."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from graphparity import config
from graphparity.base.files import require_writable, write_text
from graphparity.base.words import Progress, printable
from graphparity.cli.flags import add_project_flags, command, golden_target, orphan_notes, project_from
from graphparity.cli.outputs import add_outputs, add_report_flags, conclude, prepare_reports, require_outputs
from graphparity.cli.progress import show_progress
from graphparity.config.document import CONFIG_NAME, PYPROJECT, find_config, has_section
from graphparity.config.project import Project, read_project
from graphparity.errors import UsageError
from graphparity.flow.memo import Memo
from graphparity.gate.rows import MAX_SHARDS, GateResult, GateRow, worst_exit_code
from graphparity.gate.split import held_to_earlier, merge_shards, plan_shard
from graphparity.gate.spread.cluster import AUTO, Cluster
from graphparity.gate.spread.jobs import Jobs
from graphparity.gate.spread.schedule import need_of, run_spread
from graphparity.gate.task import Task, golden_rows, skipped_if_unavailable
from graphparity.golden.actions import check_golden, update_golden
from graphparity.golden.target import GoldenReport, GoldenTarget
from graphparity.results.result import write_json

_NO_GOLDENS = "no golden file was checked; `graphparity golden update` writes them"


def _gate_flags(parser: argparse.ArgumentParser) -> None:
    add_project_flags(parser)
    add_report_flags(parser)
    flag = parser.add_argument
    flag("--skip-unavailable", action="store_true", help="skip a check that lacks a device or a package")
    flag = parser.add_argument_group("many devices or machines").add_argument
    flag("-j", "--jobs", type=_job_count, metavar="N", help="run N cases at once, each on its own device")
    flag("--shard", type=_fraction, metavar="I/N", help="run part I of N; `graphparity merge` joins them")
    flag("--ray", metavar="ADDRESS", help=f"run the cases on this Ray cluster: HOST:PORT, or {AUTO}")


@command("gate", _gate_flags)
def run_gate_command(arguments: argparse.Namespace) -> int:
    """Run every case in the config, and the golden files, for one exit code."""
    project = project_from(arguments)
    before = prepare_reports(arguments, project.files())
    tasks, shard = _tasks(project, arguments), None
    if arguments.shard:
        index, count = arguments.shard
        with chdir(project.root):
            shard = plan_shard(project, index, count, tasks, arguments.skip_unavailable)
        tasks = [task for task in tasks if shard.cases[task.name] == index]
    with chdir(project.root), _running(tasks, arguments) as cases:
        rows = tuple(_printed(cases, arguments.skip_unavailable, before or ()))
    shard = replace(shard, rows=dict(Counter(row.name for row in rows))) if shard else None
    notes = tuple(orphan_notes(project)) if project.keeps_goldens else (_NO_GOLDENS,)
    return conclude(GateResult(rows, notes, shard), before, arguments)


def _tasks(project: Project, arguments: argparse.Namespace) -> list[Task]:
    return [
        Task(
            entry,
            golden_target(project, entry, arguments) if project.keeps_goldens and entry.golden else None,
        )
        for entry in project.select(arguments.names)
    ]


@contextmanager
def _running(tasks: list[Task], arguments: argparse.Namespace) -> Iterator[Iterator[list[GateRow]]]:
    """Run the tasks serially, in jobs or on Ray, giving each case's rows in the config's order."""
    if arguments.ray is None and arguments.jobs in (None, 1):
        yield _one_by_one(tasks, arguments.quiet)
        return
    needs = {task.name: need_of(task.entry) for task in tasks}
    pool = (
        Jobs(arguments.jobs, needs.values(), _warn)
        if arguments.ray is None
        else Cluster(arguments.ray, _warn)
    )
    with pool:
        yield run_spread(
            tasks, needs, pool, arguments.jobs or len(tasks), partial(show_progress, arguments.quiet)
        )


def _one_by_one(tasks: list[Task], quiet: bool) -> Iterator[list[GateRow]]:
    memo = Memo()
    for task in tasks:
        with show_progress(quiet) as progress:
            rows = task.run(progress, memo)
        yield rows


def _printed(
    cases: Iterable[Sequence[GateRow]], skip_unavailable: bool, before: Sequence[GateRow]
) -> Iterator[GateRow]:
    """Print and yield rows as each case ends, so that a cancelled job's log holds what was finished."""
    failed = set[object]()
    for row in chain.from_iterable(cases):
        row = held_to_earlier(before, skipped_if_unavailable(row) if skip_unavailable else row)
        # A mode that fails live fails against its golden file too, and its twin fails as it does.
        alike = row.name, row.check.mode, row.check.verdict
        print(f"{row.headline}\n  {row.cause}" if row.exit_code and alike in failed else row, flush=True)
        failed |= {alike} if row.exit_code else set()
        yield row


def _warn(message: str) -> None:
    print(f"graphparity: {printable(message)}", file=sys.stderr, flush=True)


def _job_count(text: str) -> int:
    if re.fullmatch("[0-9]{1,9}", text) and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"give a whole number, 1 or more, not {text!r}")


def _fraction(text: str) -> tuple[int, int]:
    found = re.fullmatch(" *([0-9]{1,9}) */ *([0-9]{1,9}) *", text)
    if found and 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        return int(found[1]), int(found[2])
    raise argparse.ArgumentTypeError(f"write I/N, with I from 1 to N and N up to {MAX_SHARDS}, not {text!r}")


def _merge_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARD.json", help="each shard's --json, in any order")
    parser.add_argument(
        "--config", metavar="FILE", help="the config that the shards ran (default: the nearest)"
    )
    add_report_flags(parser)


@command("merge", _merge_flags)
def run_merge_command(arguments: argparse.Namespace) -> int:
    """Join the results of `gate --shard` into one verdict, and fail if any shard is missing."""
    project = read_project(arguments.config) if arguments.config or find_config(Path.cwd()) else None
    before = prepare_reports(arguments, [*arguments.shards, *(project.files() if project else ())])
    result = merge_shards(arguments.shards, project)
    rows = tuple(_printed([result.rows], False, before or ()))
    return conclude(replace(result, rows=rows), before, arguments)


def _golden_flags(parser: argparse.ArgumentParser) -> None:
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


@command("golden", _golden_flags)
def run_golden_command(arguments: argparse.Namespace) -> int:
    """Write golden files, or check today's numbers against them."""
    project = project_from(arguments)
    entries = project.select(arguments.names)
    targets = [golden_target(project, entry, arguments) for entry in entries if entry.golden]
    if not targets:
        raise UsageError("no case here keeps a golden file; add a [[case]], or remove its golden = false")
    reports: list[GoldenReport] = arguments.action(project, targets, arguments)
    counts = Counter(report.outcome for report in reports)
    dry = " (a dry run: nothing was written)" if getattr(arguments, "dry_run", False) else ""
    print(f"\ngolden files: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}{dry}")
    return worst_exit_code(report.exit_code for report in reports)


def _check(
    project: Project, targets: list[GoldenTarget[Any]], arguments: argparse.Namespace
) -> list[GoldenReport]:
    require_outputs(arguments, reads=project.files())
    reports = _each(project, targets, check_golden, arguments.quiet)
    notes = tuple(orphan_notes(project))
    for note in notes:
        print(printable(note))
    if arguments.json:
        write_json(arguments.json, GateResult(tuple(row for r in reports for row in golden_rows(r)), notes))
    return reports


def _update(
    project: Project, targets: list[GoldenTarget[Any]], arguments: argparse.Namespace
) -> list[GoldenReport]:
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
    targets: list[GoldenTarget[Any]],
    act: Callable[[GoldenTarget[Any], Progress], GoldenReport],
    quiet: bool,
) -> list[GoldenReport]:
    reports = []
    for target in targets:
        with chdir(project.root), show_progress(quiet) as progress:
            reports.append(act(target, progress))
        print(reports[-1], flush=True)
    return reports


@command("init")
def run_init_command(arguments: argparse.Namespace) -> int:
    """Write a commented graphparity.toml in the current folder."""
    if Path(CONFIG_NAME).exists():
        raise UsageError(f"{CONFIG_NAME} exists already; edit it, or move it away first")
    if has_section(Path(PYPROJECT)):
        raise UsageError(f"{PYPROJECT} has a [tool.graphparity] table, which this would hide; edit that")
    write_text(CONFIG_NAME, files(config).joinpath("template.toml").read_text(encoding="utf-8"))
    print(f"Wrote {CONFIG_NAME}. Put your models and modes in it, then run:")
    print("  graphparity golden update\n  graphparity gate")
    return 0
