"""Check a model's fast modes against its reference."""

import argparse

from graphparity.cli.case_flags import add_case_flags, case_from
from graphparity.cli.console import add_quiet, show_progress
from graphparity.files import require_writable
from graphparity.flow import run_case
from graphparity.reports.json_file import write_json
from graphparity.reports.text import render


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--json", metavar="FILE", help="also write the result here")
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_from(arguments)
    if arguments.json:
        require_writable(arguments.json)
    with show_progress(arguments.quiet) as progress:
        result = run_case(case, progress)
    print(render(result), flush=True)
    if arguments.json:
        write_json(arguments.json, result)
    return result.verdict.exit_code
