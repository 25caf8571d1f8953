"""Inject known faults and harmless changes into a mode, and show what the check makes of each."""

import argparse

from graphparity.audit.trials import run_audit
from graphparity.cli.case_flags import add_cache_flag, add_case_flags, case_from
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, write_outputs
from graphparity.cli.progress import show_progress
from graphparity.reports.audit_text import render_audit
from graphparity.reports.html.page import audit_page


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    add_cache_flag(parser)
    parser.add_argument("--only", action="append", metavar="NAME", help="try only this change; may repeat")
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_from(arguments)
    require_outputs(arguments, reads=arguments.prompts)
    with show_progress(arguments.quiet) as progress:
        audit = run_audit(case, arguments.only or (), progress)
    print(render_audit(audit), flush=True)
    write_outputs(arguments, audit, audit_page)
    return audit.verdict.exit_code
