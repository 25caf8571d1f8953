"""Find a mismatch's smallest trigger, its ingredient and its place in the model, and write a reproduction."""

import argparse
import math
import re
import signal
from pathlib import Path

from graphparity.base.check import Verdict
from graphparity.base.errors import UsageError
from graphparity.base.result import read_result
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, write_outputs
from graphparity.cli.progress import show_progress
from graphparity.explain.explanation import Explanation
from graphparity.explain.stages import choose_check, explain
from graphparity.reports.explanation_text import render_explanation
from graphparity.reports.html.page import explanation_page


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("result", type=Path, metavar="RESULT.json", help="written by --json")
    flag("--check", type=int, metavar="N", help="which of its checks, from 1 (default: the first mismatch)")
    flag("--budget", type=float, default=900, metavar="S", help="seconds to spend (default: %(default)s)")
    flag(
        "--reproduction",
        type=Path,
        metavar="FILE",
        help="default: test_RESULT_reproduction.py beside the result",
    )
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.budget < math.inf:
        raise UsageError(f"--budget must be a number of seconds above 0, not {arguments.budget}")
    found = Explanation(choose_check(read_result(arguments.result), arguments.check))
    stem = re.sub(r"\W", "_", arguments.result.stem)  # pytest imports the file by its name
    reproduction = arguments.reproduction or arguments.result.with_name(f"test_{stem}_reproduction.py")
    require_outputs(arguments, reproduction, reads=arguments.result)
    try:
        with show_progress(arguments.quiet) as progress:
            explain(found, reproduction, arguments.budget, progress)
        code = 0 if found.failures else Verdict.UNVERIFIED.exit_code
    except KeyboardInterrupt:
        found.stopped, code = "it was interrupted", 128 + signal.SIGINT
    print(render_explanation(found), flush=True)
    write_outputs(arguments, found, explanation_page)
    return code
