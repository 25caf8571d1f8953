"""Runs a project's matrix and its goldens. Whatever goes wrong in one check stays in its row."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from graphparity.baseline import Baselines
from graphparity.config.matrix import Entry
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.flow import not_run, run_case
from graphparity.gate.rows import Row, Status, rows_of
from graphparity.golden.check import check_golden
from graphparity.golden.target import OpTarget, Outcome, Report, Target
from graphparity.mode import Mode
from graphparity.ops.entry import OpEntry
from graphparity.registry import OP_FLOW
from graphparity.result import Check, Verdict
from graphparity.workers.worker import Progress

_NOT_COMPARED = {
    Outcome.STALE: Status.STALE,
    Outcome.MISSING: Status.MISSING,
    Outcome.INVALID: Status.INVALID,
}


def run_entry(
    entry: Entry | OpEntry, target: Target | OpTarget | None, baselines: Baselines, progress: Progress
) -> Iterator[Row]:
    if isinstance(entry, OpEntry):
        progress(f"checking {entry.name}")
        blank = entry.not_run
        yield from _contained(entry.name, blank, partial(_live_op, entry))
    else:
        blank = partial(not_run, entry.case, entry.case.reference)
        yield from _live_modes(entry, baselines, progress)
    if target is not None:
        rows = _contained(entry.name, blank, lambda: golden_rows(check_golden(target, progress)))
        yield from (replace(row, golden=True) for row in rows)


def skipped_if_unavailable(row: Row) -> Row:
    return replace(row, status=Status.SKIPPED) if row.check.unavailable else row


def _live_modes(entry: Entry, baselines: Baselines, progress: Progress) -> list[Row]:
    """All together, which is faster. If that raises, one by one, so that the error lands in its own row."""
    if len(modes := entry.case.modes) > 1:
        with suppress(Exception):
            return _live(entry, modes, baselines, progress)
    rows = []
    for mode in modes:
        live = partial(_live, entry, (mode,), baselines, progress)
        rows += _contained(entry.name, partial(not_run, entry.case, mode), live)
    return rows


def _live(entry: Entry, modes: tuple[Mode, ...], baselines: Baselines, progress: Progress) -> list[Row]:
    result = run_case(replace(entry.case, modes=modes), progress, baselines)
    by_mode = groupby(result.checks, lambda check: check.mode)  # a twin follows its check
    return [row for mode, checks in by_mode for row in rows_of(entry.name, [*checks], entry.known.get(mode))]


def _live_op(entry: OpEntry) -> list[Row]:
    check = replace(entry.ask(OP_FLOW), rerun=shlex.join(["graphparity", "gate", entry.name]))
    return rows_of(entry.name, [check], entry.known)


def golden_rows(report: Report) -> list[Row]:
    rows: list[Row] = []
    for check in report.checks:
        status = Status.REGRESSED if check.verdict is Verdict.MISMATCH else Status(check.verdict.value)
        remark = "" if rows else "; ".join(report.lines)
        rows.append(Row(report.target.name, check, _NOT_COMPARED.get(report.outcome, status), True, remark))
    return rows


def _contained(name: str, blank: Callable[[CouldNotRun], Check], run: Callable[[], list[Row]]) -> list[Row]:
    try:
        return run()
    except UsageError as error:
        status, reason = Status.INVALID, str(error)
    except Exception as error:  # such as a third party's part that misbehaves in this process
        status, reason = Status.UNVERIFIED, f"the check raised {first_line(error)}"
    return [Row(name, blank(CouldNotRun(reason)), status)]
