"""Run every case in the config, and the golden files, for one exit code."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial

from graphparity.base.text import printable
from graphparity.cli.gate_reports import add_report_flags, conclude, prepare_reports
from graphparity.cli.progress import show_progress
from graphparity.cli.project_flags import add_project_flags, golden_target, orphan_notes, project_from
from graphparity.config.project import Project
from graphparity.flow.memo import Memo
from graphparity.gate.rows import GateResult, Row
from graphparity.gate.shard import MAX_SHARDS
from graphparity.gate.split import plan_shard
from graphparity.gate.spread.cluster import AUTO, Cluster
from graphparity.gate.spread.jobs import Jobs
from graphparity.gate.spread.schedule import need_of, run_spread
from graphparity.gate.task import Task, skipped_if_unavailable

_NO_GOLDENS = "no golden file was checked; `graphparity golden update` writes them"


def configure(parser: argparse.ArgumentParser) -> None:
    add_project_flags(parser)
    add_report_flags(parser)
    flag = parser.add_argument
    flag("--skip-unavailable", action="store_true", help="skip a check that lacks a device or a package")
    flag = parser.add_argument_group("many devices or machines").add_argument
    flag("-j", "--jobs", type=_job_count, metavar="N", help="run N cases at once, each on its own device")
    flag("--shard", type=_fraction, metavar="I/N", help="run part I of N; `graphparity merge` joins them")
    flag("--ray", metavar="ADDRESS", help=f"run the cases on this Ray cluster: HOST:PORT, or {AUTO}")


def run(arguments: argparse.Namespace) -> int:
    project = project_from(arguments)
    before = prepare_reports(arguments)
    tasks, shard = _tasks(project, arguments), None
    if arguments.shard:
        index, count = arguments.shard
        with chdir(project.root):
            shard = plan_shard(index, count, tasks, arguments.skip_unavailable)
        tasks = [task for task in tasks if shard.cases[task.name] == index]
    with chdir(project.root), _running(tasks, arguments) as cases:
        rows = tuple(_printed(cases, arguments.skip_unavailable))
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
def _running(tasks: list[Task], arguments: argparse.Namespace) -> Iterator[Iterator[list[Row]]]:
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


def _one_by_one(tasks: list[Task], quiet: bool) -> Iterator[list[Row]]:
    memo = Memo()
    for task in tasks:
        with show_progress(quiet) as progress:
            rows = task.run(progress, memo)
        yield rows


def _printed(cases: Iterator[list[Row]], skip_unavailable: bool) -> Iterator[Row]:
    """Print and yield rows as each case ends, so that a cancelled job's log holds what was finished."""
    for rows in cases:
        for row in map(skipped_if_unavailable, rows) if skip_unavailable else rows:
            print(row, flush=True)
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
