from dataclasses import replace

import pytest

from graphparity.base.judgement import Finding, Tally
from graphparity.config.matrix import KnownFailure
from graphparity.gate.rows import GateResult, GateRow, Status, gate_rows
from graphparity.gate.split import changes_since, read_stored
from graphparity.reports.markdown import render_markdown
from graphparity.results.check import Check, Coverage, Verdict
from graphparity.results.result import Result, write_json

PASSED = Check("m", "compile", "float32", Verdict.PASS, tally=Tally(steps=8, margin=0.1))
DRIFTED = replace(PASSED, verdict=Verdict.MISMATCH, findings=(Finding("drift", "too large an rms"),))
CRASHED = replace(PASSED, verdict=Verdict.UNVERIFIED, reasons=("it raised",), output="no kernel for bf16")
LACKING = replace(CRASHED, unavailable=True)


@pytest.mark.parametrize(
    ("check", "listed", "status"),
    [
        (DRIFTED, {"kinds": ("drift", "vocabulary")}, Status.KNOWN),
        (DRIFTED, {"kinds": ("vocabulary",)}, Status.DEVIANT),
        (DRIFTED, {"match": "rms"}, Status.KNOWN),
        (DRIFTED, {"match": "prefill"}, Status.DEVIANT),
        (CRASHED, {"verdict": "unverified", "match": "no kernel"}, Status.KNOWN),
        (CRASHED, {"verdict": "unverified", "match": "SIGSEGV"}, Status.DEVIANT),
        (DRIFTED, {"verdict": "unverified", "match": "rms"}, Status.DEVIANT),
        (LACKING, {}, Status.UNVERIFIED),
        (PASSED, {}, Status.FIXED),
    ],
)
def test_a_known_failure_covers_only_the_failure_that_it_describes(check, listed, status):
    (row,) = gate_rows("case", [check], KnownFailure("why", **listed))
    assert (row.status, row.exit_code == 0) == (status, status is Status.KNOWN)


def test_known_crashes_and_a_matching_reference_alone_do_not_pass_the_gate():
    rows = (GateRow("case", CRASHED, Status.KNOWN), GateRow("case", PASSED, Status.PASS, golden=True))
    assert GateResult(rows).exit_code == 3


def test_changes_name_new_statuses_new_versions_and_an_error_that_nears_its_limit(tmp_path):
    def rows(torch, **checks):
        return [gate_rows(name, [replace(c, provenance={"torch": torch})])[0] for name, c in checks.items()]

    write_json(tmp_path / "a.json", GateResult(tuple(rows("1", a=PASSED, b=PASSED, c=PASSED, d=PASSED))))
    nearer = replace(PASSED, tally=Tally(steps=8, margin=0.8))
    assert changes_since(
        read_stored(tmp_path / "a.json")[1], rows("2", a=PASSED, b=DRIFTED, c=nearer, e=PASSED)
    ) == [
        "torch was 1, and is 2",
        "b: m  compile  float32: was pass, and is mismatch",
        "c: m  compile  float32: its worst error grew from 10% to 80% of its limit",
        "e: m  compile  float32: new, pass",
        "d: m  compile  float32: no longer run; it was pass",
    ]


def test_the_result_of_a_single_check_can_be_the_earlier_one(tmp_path):
    write_json(tmp_path / "check.json", Result((DRIFTED,)))
    found = changes_since(read_stored(tmp_path / "check.json")[1], gate_rows("case", [PASSED]))
    assert found == ["case: m  compile  float32: was mismatch, and is pass"]


def test_a_passing_gate_keeps_its_checks_warnings_and_says_what_none_of_them_sees():
    def passed(*unseen, notes=()):
        check = Check("m", "graph", "float32", Verdict.PASS, notes=notes, coverage=Coverage(unseen=unseen))
        return GateRow("case", check, Status.PASS)

    result = GateResult((passed("half", "chunks", notes=("it may have fallen back",)), passed("chunks")))
    assert "it may have fallen back" in str(result.rows[0])
    assert result.remarks == ("No check here can see: chunks",)
    assert all(words in render_markdown(result) for words in ("fallen back", "can see"))
