"""Check a model's fast modes against its reference."""

import argparse

from graphparity.cli.case_flags import add_case_flags, case_from
from graphparity.cli.outputs import (
    add_outputs,
    add_quiet,
    require_outputs,
    show_progress,
    show_result,
)
from graphparity.flow.run import run_case


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_from(arguments)
    require_outputs(arguments, reads=arguments.prompts)
    with show_progress(arguments.quiet) as progress:
        result = run_case(case, progress)
    return show_result(arguments, result)
