"""Every report gives one finding the same place, size and limit."""

import re
from xml.etree import ElementTree

import pytest

from checking import patch, small_check
from graphparity.base.judgement import Finding
from graphparity.gate.rows import GateResult, gate_rows
from graphparity.reports.junit import render_junit
from graphparity.reports.markdown import render_markdown
from graphparity.reports.page import gate_page
from graphparity.results.text import finding_size


@pytest.fixture(scope="module", params=["late_decode_position", "whole_class"])
def gate(request):
    return GateResult(tuple(gate_rows("case", small_check(patch(request.param)).checks)))


def test_the_reports_of_a_real_mismatch_agree(gate):
    place, message, *rest = (line.strip() for line in str(gate.rows[0]).splitlines()[1:4])
    size = next((line for line in rest if line.startswith("error ")), "")
    told = "; ".join(filter(None, (f"{place}: {message}", size)))
    assert ElementTree.fromstring(render_junit(gate)).find(".//failure").get("message") == f"mismatch: {told}"
    markdown = re.sub(r"\\(.)", r"\1", render_markdown(gate))
    assert f"| {size.partition('(')[2].rstrip(')')} | {told} |" in markdown
    (entry,) = gate_page(gate).checks
    assert [entry["findings"][0][key] for key in ("place", "message", "size")] == [place, message, size]
    assert entry["text"] == str(gate.rows[0])


def test_a_step_s_ratio_in_the_table_is_its_finding_s(gate):
    check = gate.rows[0].check
    first_at = {(finding.request, finding.step): finding for finding in reversed(check.findings)}
    assert len(first_at) > 1
    for (request, step), finding in first_at.items():
        ratio = float("inf") if finding.error is None else finding.error / finding.limit
        assert check.steps.ratios[request][step] == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize(
    ("error", "limit", "words"),
    [(1.0004, 1, "(1.01 times the limit)"), (2.49, 2.1e-6, "(1190000 times the limit)"), (1, 0, "outright)")],
)
def test_a_failing_error_is_never_worded_as_within_its_limit(error, limit, words):
    assert finding_size(Finding("drift", "", error=error, limit=limit)).endswith(words)
