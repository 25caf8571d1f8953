"""`graphparity`: picks the command, and turns errors into one line and an exit code."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from difflib import get_close_matches
from typing import Any, NoReturn, TextIO, cast

from graphparity.base import __version__
from graphparity.base.words import printable
from graphparity.cli import checks, hunt, machine, project, traces  # noqa: F401 - each registers its commands
from graphparity.cli.flags import COMMANDS
from graphparity.cli.outputs import retire_reports
from graphparity.errors import CouldNotRun, UsageError
from graphparity.results.check import USAGE_EXIT_CODE, Verdict

_LAST_STANDARD_DESCRIPTOR = 2


class _Outlet:
    """A stream that discards its text from the first write that fails."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python gives None for one that was closed from the start
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        with self._discarding():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes the stream again as it exits, and a failure there would change the exit code.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())
            os.close(null)
            if not isinstance(error, BrokenPipeError):
                print(f"graphparity: the rest of the output is lost: {error.strerror}", file=sys.stderr)


@contextmanager
def forgiving_streams() -> Iterator[None]:
    # A closed standard descriptor would be given to a worker's socket, and be overwritten in the worker.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _LAST_STANDARD_DESCRIPTOR:
        os.set_inheritable(spare, True)
    os.close(spare)
    out, err = (cast(TextIO, _Outlet(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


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
    arguments, strays = build_parser().parse_known_args([_with_dashes(word) for word in words])
    if strays:
        flags = [flag for action in arguments.parser._actions for flag in action.option_strings]
        close = get_close_matches(strays[0].partition("=")[0], flags, n=1, cutoff=0.8)
        arguments.parser.error(
            f"unrecognized arguments: {' '.join(strays)}" + "".join(f" (did you mean {x}?)" for x in close)
        )
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="graphparity",
        description="Does the fast path still compute the same model?",
        epilog="Exit codes: 0 pass, 1 mismatch, 2 usage, 3 unverified.",
    )
    parser.add_argument("--version", action="version", version=f"graphparity {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_flags, run) in sorted(COMMANDS.items()):
        add_flags(own := choices.add_parser(name, help=run.__doc__, description=run.__doc__))
        own.set_defaults(run=run, parser=own)
    return parser


def _with_dashes(word: str) -> str:
    """Turn `_` into `-` in a flag's name: flags pasted from a server's command line mix the two."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
