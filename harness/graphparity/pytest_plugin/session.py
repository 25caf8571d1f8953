"""What lasts a whole pytest run: a folder that xdist's workers share, and the summary of every check."""

from __future__ import annotations

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from graphparity.pytest_plugin import options

_KEY = "graphparity_scratch"

RECORDS = "graphparity_records"  # the report's attribute

_COLOURS = {"pass": "green", "mismatch": "red", "unverified": "yellow"}


class Scratch:
    def __init__(self, config: pytest.Config) -> None:
        self._handed: str | None = getattr(config, "workerinput", {}).get(_KEY)
        self._made: str | None = None

    @property
    def folder(self) -> Path | None:
        """The shared folder. None without xdist, and for a worker on another machine."""
        return Path(self._handed) if self._handed and Path(self._handed).is_dir() else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        with suppress(OSError):  # a full disk must not stop a run that may not even use the plugin
            self._made = self._made or tempfile.mkdtemp(prefix="graphparity-")
        node.workerinput[_KEY] = self._made

    def pytest_unconfigure(self) -> None:
        if self._made:
            shutil.rmtree(self._made, ignore_errors=True)


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._path = options.json_path(config)
        self._records: dict[str, list[dict[str, Any]]] = {}  # by test
        self._failed = False
        self._unwritten = ""

    def pytest_sessionstart(self) -> None:
        if self._path:
            from graphparity.base.files import require_writable
            from graphparity.errors import UsageError
            from graphparity.reports.retire import retire

            retire(self._path)
            try:
                require_writable(self._path)
            except UsageError as error:
                raise pytest.UsageError(f"--parity-json: {error}") from None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._failed |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, RECORDS):
            self._failed |= report.failed
            self._records.setdefault(report.nodeid, []).extend(json.loads(getattr(report, RECORDS)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._path:
            from graphparity.errors import UsageError
            from graphparity.results.check import Verdict
            from graphparity.results.result import RESULT_SCHEMA, write_json

            self._failed |= session.exitstatus == pytest.ExitCode.INTERRUPTED
            checks = [{"name": test, **record["check"]} for test, record in self._in_order()]
            # A test that failed before its check ran leaves no check, and must not leave a pass.
            verdicts = [Verdict(check["verdict"]) for check in checks] + [Verdict.UNVERIFIED] * self._failed
            result = {"schema": RESULT_SCHEMA, "verdict": Verdict.worst(verdicts), "checks": checks}
            try:
                write_json(self._path, result)
            except UsageError as error:
                self._unwritten = f"--parity-json: {error}"
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._unwritten:
            terminalreporter.line(self._unwritten, red=True)
        if records := self._in_order():
            from graphparity.base.words import printable

            terminalreporter.section("graphparity")
            for test, record in records:
                colour = {_COLOURS[record["check"]["verdict"]]: True}
                terminalreporter.line(printable(f"{record['line']}  in {test.partition('[')[0]}"), **colour)
                for line in record.get("more", ()):
                    terminalreporter.line(f"  {printable(line)}")

    def _in_order(self) -> list[tuple[str, dict[str, Any]]]:
        return [(test, record) for test in sorted(self._records) for record in self._records[test]]
