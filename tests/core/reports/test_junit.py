from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from graphparity.base.judgement import Finding
from graphparity.gate.rows import GateResult, GateRow, Status
from graphparity.reports.junit import render_junit
from graphparity.results.check import Check, Verdict


def parsed(*rows):
    return ElementTree.fromstring(render_junit(GateResult(rows)).encode())


def test_each_status_becomes_the_element_that_ci_systems_expect():
    expected = [
        (Verdict.PASS, Status.PASS, "system-out"),
        (Verdict.MISMATCH, Status.KNOWN, "skipped"),
        (Verdict.MISMATCH, Status.REGRESSED, "failure"),
        (Verdict.PASS, Status.FIXED, "failure"),
        (Verdict.UNVERIFIED, Status.STALE, "error"),
    ]
    root = parsed(*(GateRow("c", Check("m", "compile", "float32", v), status) for v, status, _ in expected))
    assert [case[0].tag for case in root.iter("testcase")] == [tag for _, _, tag in expected]
    assert [root[0].get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "1"]
    assert set(root.attrib) == {"tests", "failures", "errors", "time"}


@given(st.text(st.characters()))
@example('</failure>]]>&"\x00\x1b\uffff\ud800')
def test_any_text_leaves_the_xml_well_formed(text):
    check = Check(text, text, "float32", Verdict.MISMATCH, (Finding("drift", text),), output=text)
    (case,) = parsed(GateRow(text, check, Status.MISMATCH, remark=text)).iter("testcase")
    assert [element.tag for element in case.iter()] == ["testcase", "failure"]
