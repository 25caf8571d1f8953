"""The gate's rows as JUnit XML, which most CI systems show as a list of tests."""

import re
from collections import Counter
from xml.etree import ElementTree

from graphparity.base.words import printable
from graphparity.gate.rows import GateResult, GateRow, Status
from graphparity.results.check import Verdict

_NOT_XML = re.compile("[\ufffe\uffff]")  # `printable` has dealt with the rest
_COUNTED = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def render_junit(result: GateResult) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="graphparity")
    suite.extend([_test_case(row) for row in result.rows])
    if result.compared_nothing:  # or a reader of this file alone would see no failure
        empty = ElementTree.SubElement(suite, "testcase", classname="graphparity", name="the gate")
        ElementTree.SubElement(empty, "error", message="nothing was compared")
    if result.shard:  # nor would that reader see that it is only a part
        rest = ElementTree.SubElement(
            suite, "testcase", classname="graphparity", name=f"beyond shard {result.shard}"
        )
        ElementTree.SubElement(rest, "skipped", message=result.summary)
    counts = Counter(child.tag for case in suite for child in case)
    for element in (root, suite):
        element.attrib |= {"tests": str(len(suite)), **{name: str(counts[t]) for t, name in _COUNTED.items()}}
        element.set("time", f"{sum(row.check.seconds for row in result.rows):.2f}")
    del root.attrib["skipped"]  # the schema allows it on a suite alone
    ElementTree.indent(root)
    text = _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _test_case(row: GateRow) -> ElementTree.Element:
    case = ElementTree.Element(
        "testcase", classname=printable(row.name), name=row.title, time=f"{row.check.seconds:.2f}"
    )
    if row.status is Status.PASS:
        ElementTree.SubElement(case, "system-out").text = row.details
    else:
        tag = {0: "skipped", Verdict.MISMATCH.exit_code: "failure"}.get(row.exit_code, "error")
        message = f"{row.status}: {row.cause}"
        ElementTree.SubElement(case, tag, type=row.status.value, message=message).text = row.details
    return case
