"""Progress goes to standard error, so that standard output holds the result alone."""

import argparse
import math
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from graphparity.reports.text import printable
from graphparity.workers.worker import Progress, silent

_LOG_INTERVAL = 10.0


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


@contextmanager
def show_progress(quiet: bool) -> Iterator[Progress]:
    """One changing line on a terminal. In a log, a line for each new activity, or every few seconds."""
    started, live = time.monotonic(), sys.stderr.isatty()
    last_shown: dict[str, float] = {}  # by activity, since sides that run together take turns to speak

    def show(message: str) -> None:
        now, activity = time.monotonic(), message.translate(dict.fromkeys(b"0123456789"))
        line = f"[{now - started:4.0f}s] {printable(message)}"
        if live:
            print(
                f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        elif now - last_shown.get(activity, -math.inf) > _LOG_INTERVAL:
            print(f"{line}\n", end="", file=sys.stderr, flush=True)  # one write, so that lines do not mix
            last_shown[activity] = now

    try:
        yield silent if quiet else show
    finally:
        if live and not quiet:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
