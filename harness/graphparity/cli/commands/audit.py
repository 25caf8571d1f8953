"""Inject known faults and harmless changes into a mode, and show what the check makes of each."""

import argparse

from graphparity.audit.trials import run_audit
from graphparity.cli.case_flags import add_case_flags, case_from
from graphparity.cli.console import add_quiet, show_progress
from graphparity.files import require_writable
from graphparity.reports.audit_text import render_audit
from graphparity.reports.json_file import write_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--only", action="append", metavar="NAME", help="try only this change; may repeat")
    parser.add_argument("--json", metavar="FILE", help="also write the audit here")
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_from(arguments)
    if arguments.json:
        require_writable(arguments.json)
    with show_progress(arguments.quiet) as progress:
        audit = run_audit(case, arguments.only or (), progress)
    print(render_audit(audit), flush=True)
    if arguments.json:
        write_json(arguments.json, audit)
    return audit.verdict.exit_code
