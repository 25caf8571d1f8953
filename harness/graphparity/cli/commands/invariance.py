"""Check that one side's numbers depend on no batch, chunk, phase or cached prefix."""

import argparse

from graphparity.cli.case_flags import add_case_flags, case_options, single_side
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, show_result
from graphparity.cli.progress import show_progress
from graphparity.invariance.relations import RELATIONS
from graphparity.invariance.run import check_invariance


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser, one_side=True)
    parser.add_argument(
        "--relation", action="append", choices=RELATIONS, help="may repeat (default: all that the mode has)"
    )
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    mode, relations = single_side(arguments, "invariance"), arguments.relation
    require_outputs(arguments, reads=arguments.prompts)
    with show_progress(arguments.quiet) as progress:
        result = check_invariance(
            mode=mode, relations=relations, progress=progress, **case_options(arguments)
        )
    return show_result(arguments, result)
