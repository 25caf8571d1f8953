"""The HTML report: one offline page. Users' text reaches it only as JSON, and the DOM only as text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from graphparity.audit import Audit
from graphparity.base.files import write_text
from graphparity.base.schema import to_data
from graphparity.explain.explanation import Departure, Explanation
from graphparity.gate.rows import GateResult
from graphparity.reports.terminal import answers, audit_tables, audit_totals
from graphparity.results.check import Check, Verdict
from graphparity.results.result import Result
from graphparity.results.text import cause_lines, finding_size, render_check


@dataclass(frozen=True)
class Table:
    caption: str
    rows: Sequence[Sequence[str]]
    has_heading: bool = True


@dataclass(frozen=True)
class Page:
    title: str
    checks: Sequence[dict[str, Any]]
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    layers: Sequence[Departure] = ()


def result_page(result: Result) -> Page:
    return Page(result.summary, [_entry(check) for check in result.checks])


def gate_page(result: GateResult) -> Page:
    entries = [
        _entry(row.check, f"{row.name}: ", "golden" * row.golden, row.status)
        | {"ok": not row.exit_code, "text": f"{row.headline}\n{row.details}"}
        for row in result.rows
    ]
    return Page(result.summary, entries, result.notes)


def audit_page(audit: Audit) -> Page:
    tables = [Table(f"Each {rows[0][0]}", rows) for rows in audit_tables(audit)]
    notes = list(audit_totals(audit)) if audit.trials else ["Nothing was injected: the check does not pass."]
    return Page(f"Audit: {audit.verdict.upper()}", [_entry(check) for check in audit.clean], notes, tables)


def explanation_page(found: Explanation) -> Page:
    entries = [_entry(found.shrunk, label="shrunk")] if found.shrunk else []
    entries.append(_entry(found.check, label="as first run"))
    table = Table("Explanation", answers(found), has_heading=False)
    return Page("A mismatch, explained", entries, tables=[table], layers=found.layers)


def write_page(path: str | Path, page: Page) -> None:
    folder = files(__package__)
    shell, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    # With no "<" in it, the data cannot end its element or open a comment.
    data = json.dumps(to_data(page), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    write_text(path, shell.format(style=style, script=script, digest=digest, data=data))


def _entry(check: Check, name: str = "", label: str = "", status: str = "") -> dict[str, Any]:
    quantization = check.case.quantization if check.case else None
    twin = f"twin of {check.twin_of}" if check.twin_of else ""
    return {
        "row": name + ", ".join(filter(None, (check.model, check.dtype, quantization, twin))),
        "column": ", ".join(filter(None, (check.mode, label))),
        "status": status or check.verdict,
        "ok": check.verdict is Verdict.PASS,
        "verdict": check.verdict,
        "text": render_check(check),
        "cause": cause_lines(check),
        "coverage": check.coverage,
        "evidence": check.evidence,
        "steps": check.steps,
        "findings": [
            to_data(finding) | {"size": finding_size(finding)}
            for finding in check.findings
            if finding.request is not None
        ],
    }
