"""Check that two ways to score speculative proposals give the same scores."""

import argparse

from graphparity.cli.case_flags import add_model_flags
from graphparity.cli.console import add_quiet, show_progress
from graphparity.files import require_writable
from graphparity.reports.json_file import write_json
from graphparity.reports.text import render
from graphparity.scorers import grid
from graphparity.scorers.compare import OPTIONS, compare_scorers
from graphparity.scorers.side import DEFAULT_REFERENCE, DEFAULT_SCORER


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
    flag("--json", metavar="FILE", help="also write the result here")
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.json:
        require_writable(arguments.json)
    names = ("model", "scorer", "reference", "batch_sizes", "proposal_lengths", *OPTIONS)
    with show_progress(arguments.quiet) as progress:
        result = compare_scorers(**{name: getattr(arguments, name) for name in names}, progress=progress)
    print(render(result), flush=True)
    if arguments.json:
        write_json(arguments.json, result)
    return result.verdict.exit_code


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("write whole numbers with commas, such as 1,2,4") from None
