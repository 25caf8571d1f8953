"""Check that two ways to score speculative proposals give the same scores."""

import argparse

from graphparity.cli.case_flags import add_model_flags
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, show_result
from graphparity.cli.progress import show_progress
from graphparity.scorers import grid
from graphparity.scorers.compare import DEFAULT_REFERENCE, DEFAULT_SCORER, OPTIONS, compare_scorers


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    flag = parser.add_argument
    kinds = f"{DEFAULT_SCORER}, {DEFAULT_REFERENCE} or package.module:function (default: %(default)s)"
    flag("--scorer", default=DEFAULT_SCORER, metavar="NAME", help=kinds)
    flag("--reference", default=DEFAULT_REFERENCE, metavar="NAME", help="the same (default: %(default)s)")
    for name, default in (("--batch-sizes", grid.BATCH_SIZES), ("--proposal-lengths", grid.PROPOSAL_LENGTHS)):
        flag(
            name,
            type=_numbers,
            default=",".join(map(str, default)),
            metavar="N,N",
            help="(default: %(default)s)",
        )
    flag("--seed", type=int, metavar="N", help="the same seed cuts the same proposals (default: 0)")
    flag("--atol", type=float, metavar="X", help="a fixed tolerance in place of the measured one")
    flag("--top-k", type=int, metavar="K", help="tokens compared one by one at each position")
    add_outputs(parser, html=False)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    require_outputs(arguments)
    names = ("model", "scorer", "reference", "batch_sizes", "proposal_lengths", *OPTIONS)
    with show_progress(arguments.quiet) as progress:
        result = compare_scorers(**{name: getattr(arguments, name) for name in names}, progress=progress)
    return show_result(arguments, result)


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("write whole numbers with commas, such as 1,2,4") from None
