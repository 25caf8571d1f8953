"""The gate's unit of work: one case with its modes and its golden file. An error stays in its own row."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from traceback import format_exception
from typing import Any

from graphparity.base.judgement import Code
from graphparity.base.words import News, Progress
from graphparity.checks.cases import run_case
from graphparity.config.matrix import Entry
from graphparity.config.project import OpEntry
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.flow.memo import Memo
from graphparity.flow.twin import TWIN
from graphparity.gate.rows import GateRow, Status, gate_rows
from graphparity.golden.actions import check_golden
from graphparity.golden.target import GoldenReport, GoldenTarget
from graphparity.ops.api import check_op_case
from graphparity.results.check import OpenCheck, Verdict, open_check

_NO_TWIN = (
    f"{TWIN} did not fit in the free memory, so a small error could hide in rounding; "
    "if other jobs held that memory, use fewer --jobs"
)


@dataclass(frozen=True)
class Task:
    entry: Entry | OpEntry
    target: GoldenTarget[Any] | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def timeout(self) -> float:
        return self.entry.timeout if isinstance(self.entry, OpEntry) else self.entry.case.timeout

    def run(self, progress: Progress, memo: Memo | None = None) -> list[GateRow]:
        entry, target = self.entry, self.target
        if isinstance(entry, OpEntry):
            progress(News(f"checking {entry.name}"))
            rows = _contained(self.name, self._blanks(), partial(_live_op, entry))
        else:
            rows = _contained(self.name, self._blanks(), partial(_live_modes, entry, memo, progress))
        if target is not None:
            golden = _contained(
                self.name, [target.blank()], lambda: golden_rows(check_golden(target, progress))
            )
            rows += [replace(row, golden=True) for row in golden]
        return rows

    def not_run(self, failure: CouldNotRun) -> list[GateRow]:
        """The unverified rows of a lost case. Neither a known failure nor --skip-unavailable excuses it."""
        failure = CouldNotRun(failure.reason, failure.output)
        return [
            GateRow(self.name, check.not_run(failure).close(), Status.UNVERIFIED) for check in self._blanks()
        ]

    def _blanks(self) -> list[OpenCheck]:
        if isinstance(self.entry, OpEntry):
            return [self.entry.blank()]
        return [open_check(self.entry.case, mode) for mode in self.entry.case.modes]

    def golden_bytes(self) -> bytes | None:
        """The golden file's content, or None if there is no file to read."""
        try:
            return self.target.path.read_bytes() if self.target else None
        except OSError:
            return None


def skipped_if_unavailable(row: GateRow) -> GateRow:
    return replace(row, status=Status.SKIPPED) if row.check.unavailable else row


def _live_modes(entry: Entry, memo: Memo | None, progress: Progress) -> list[GateRow]:
    errors: dict[str, Exception] = {}
    blanks = {str(mode): open_check(entry.case, mode) for mode in entry.case.modes}
    result, rows = run_case(entry.case, progress, memo, errors=errors), []
    for mode, group in groupby(result.checks, lambda check: check.mode):  # a twin follows its check
        checks = list(group)
        if mode not in errors or checks[0].tally.steps:  # it may be the twin that raised
            rows += gate_rows(entry.name, checks, entry.known.get(mode))
        if mode in errors:
            rows.append(_error_row(entry.name, blanks[mode], errors[mode]))
    return [
        replace(row, remark=row.remark or _NO_TWIN) if Code.NO_ROOM_FOR_TWIN in row.check.codes else row
        for row in rows
    ]


def _live_op(entry: OpEntry) -> list[GateRow]:
    check = replace(entry.call(check_op_case), rerun=shlex.join(["graphparity", "gate", entry.name]))
    return gate_rows(entry.name, [check.close()], entry.known)


def golden_rows(report: GoldenReport) -> list[GateRow]:
    rows: list[GateRow] = []
    for check in report.checks:
        status = Status.REGRESSED if check.verdict is Verdict.MISMATCH else Status(check.verdict.value)
        remark = "" if rows else "; ".join(report.lines)
        rows.append(
            GateRow(
                report.target.name,
                check,
                status if report.was_compared else Status(report.outcome),
                True,
                remark,
            )
        )
    return rows


def _contained(name: str, blanks: list[OpenCheck], run: Callable[[], list[GateRow]]) -> list[GateRow]:
    try:
        return run()
    except Exception as error:  # such as a third party's part that misbehaves in this process
        return [_error_row(name, blank, error) for blank in blanks]


def _error_row(name: str, check: OpenCheck, error: Exception) -> GateRow:
    if isinstance(error, UsageError):
        return GateRow(name, check.not_run(CouldNotRun(str(error))).close(), Status.INVALID)
    failure = CouldNotRun(f"the check raised {first_line(error)}", "".join(format_exception(error, limit=-6)))
    return GateRow(name, check.not_run(failure).close(), Status.UNVERIFIED)
