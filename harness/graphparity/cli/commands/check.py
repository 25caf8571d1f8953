"""Check a model's fast modes against its reference."""

import argparse

from graphparity.base.check import Check
from graphparity.base.text import render_check
from graphparity.cli.case_flags import add_cache_flag, add_case_flags, case_from
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, write_outputs
from graphparity.cli.progress import show_progress
from graphparity.flow.run import run_case
from graphparity.reports.html.page import result_page


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--fail-fast", action="store_true", help="stop at the first sure finding")
    add_cache_flag(parser)
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_from(arguments)
    require_outputs(arguments, reads=arguments.prompts)
    shown: list[Check] = []

    def announce(check: Check) -> None:
        progress.say("\n" * bool(shown) + render_check(check))
        shown.append(check)

    with show_progress(arguments.quiet) as progress:
        result = run_case(case, progress, announce=announce)
    if len(shown) > 1:
        print(f"\n{result.summary}", flush=True)
    write_outputs(arguments, result, result_page)
    return result.verdict.exit_code
