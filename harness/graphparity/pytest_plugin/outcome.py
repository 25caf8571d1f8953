"""Makes a parity test's report say what was found, and carry its checks to the summary."""

import json

import pytest

from graphparity.errors import ParityError, UsageError
from graphparity.pytest_plugin.fixture import Parity
from graphparity.pytest_plugin.summary import RECORDS

_IDLE = "this test has the parity marker but checked nothing; call parity.check() or parity.golden()"


def amend_report(report: pytest.TestReport, call: pytest.CallInfo[None], parity: Parity) -> None:
    error = call.excinfo
    if report.failed and error and error.errisinstance((ParityError, UsageError)):
        report.longrepr = error.getrepr(style="value", chain=False)
    elif report.when == "call" and report.passed and parity.cell.marked and not parity.records:
        report.outcome, report.longrepr = "failed", _IDLE
    setattr(report, RECORDS, json.dumps(parity.records[parity.reported :]))
    parity.reported = len(parity.records)
