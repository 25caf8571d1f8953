from markdown_it import MarkdownIt

from graphparity.base.judgement import Finding
from graphparity.gate.rows import GateResult, GateRow, Status
from graphparity.reports.markdown import MAX_BYTES, render_markdown
from graphparity.results.check import Check, Verdict

PASSED = GateRow("fine", Check("m", "compile", "float32", Verdict.PASS), Status.PASS)


def failed(text):
    check = Check("m", "compile", "float32", Verdict.MISMATCH, (Finding("drift", text),), output=text)
    return GateRow(text, check, Status.MISMATCH)


def test_users_text_stays_text():
    text = "<b>a|b\\| ![x](y) *c* ````\n```\n# d"
    markdown = render_markdown(GateResult((failed(text),), notes=(text,)), changes=[text])
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not any(tag in html for tag in ("<b>", "<img", "<em>", "<h1>"))
    assert "<td>&lt;b&gt;a|b\\| ![x](y) *c* ````\\n```\\n# d</td>" in html
    assert html.count("<pre>") == 1


def test_a_huge_summary_is_cut_under_the_limit_with_failures_first_and_no_open_fence():
    markdown = render_markdown(GateResult((PASSED, *[failed("é" * 3000)] * 200)))
    assert MAX_BYTES / 2 < len(markdown.encode()) <= MAX_BYTES
    assert (markdown.count("| mismatch |"), markdown.count("| pass |")) == (200, 0)
    assert markdown.endswith("```\n\n\nThe rest does not fit here; the JSON result has every check.\n")
