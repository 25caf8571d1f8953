"""`graphparity`: picks the command, and turns errors into one line and an exit code."""

import argparse
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from graphparity.base import __version__
from graphparity.base.check import USAGE_EXIT_CODE, Verdict
from graphparity.base.errors import CouldNotRun, UsageError
from graphparity.base.text import printable
from graphparity.cli import commands
from graphparity.cli.outputs import retire_reports
from graphparity.cli.streams import forgiving_streams


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    with forgiving_streams():
        return _run(sys.argv[1:] if argv is None else argv)


def _run(words: Sequence[str]) -> int:
    try:
        retire_reports(words)
        arguments = parse_arguments(words)
        code: int = arguments.run(arguments)
    except UsageError as error:
        print(f"graphparity: error: {printable(str(error))}", file=sys.stderr)
        return USAGE_EXIT_CODE
    except (CouldNotRun, OSError) as failure:  # a traceback would exit 1, which means a mismatch
        print(f"graphparity: unverified: {printable(str(failure))}", file=sys.stderr)
        return Verdict.UNVERIFIED.exit_code
    except Exception:
        traceback.print_exc()
        print("graphparity: unverified: this is a bug in graphparity; please report it", file=sys.stderr)
        return Verdict.UNVERIFIED.exit_code
    except KeyboardInterrupt:
        print("graphparity: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return code


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    return build_parser().parse_args([_with_dashes(word) for word in words])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="graphparity",
        description="Does the fast path still compute the same model?",
        epilog="Exit codes: 0 pass, 1 mismatch, 2 usage, 3 unverified.",
    )
    parser.add_argument("--version", action="version", version=f"graphparity {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{name}")
        command = choices.add_parser(name, help=module.__doc__, description=module.__doc__)
        if hasattr(module, "configure"):
            module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def _with_dashes(word: str) -> str:
    """Turn `_` into `-` in a flag's name: flags pasted from a server's command line mix the two."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
