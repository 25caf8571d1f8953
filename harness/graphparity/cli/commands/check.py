"""Check a model's fast modes against its reference."""

import argparse

from graphparity.cli.case_flags import add_case_flags, case_from
from graphparity.cli.console import add_quiet, show_progress
from graphparity.cli.outputs import add_outputs, require_outputs, write_outputs
from graphparity.flow import run_case
from graphparity.reports.html.page import result_page
from graphparity.reports.text import render


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_from(arguments)
    require_outputs(arguments, reads=arguments.prompts)
    with show_progress(arguments.quiet) as progress:
        result = run_case(case, progress)
    print(render(result), flush=True)
    write_outputs(arguments, result, result_page)
    return result.verdict.exit_code
