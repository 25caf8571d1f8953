"""Progress on standard error: a bar for each side on a terminal, and plain lines in a log."""

import math
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphparity.base.text import printable
from graphparity.flow.side import DONE

_LOG_INTERVAL = 10.0
_COUNTED = re.compile(r"(\d+) of (\d+)(?: \((\d+)%\))?$")
_MOST_BARS = 6


class Quiet:
    def __call__(self, message: str) -> None:
        """Take a message: the side's name, a colon and what it is doing."""

    def say(self, text: str) -> None:
        """Print to standard output, clear of any bars."""
        print(text, flush=True)

    def clear(self) -> None:
        """Take away any bars."""


class Lines(Quiet):
    """A line for each activity, every few seconds."""

    def __init__(self) -> None:
        self._started, self._shown = time.monotonic(), dict[str, float]()

    def __call__(self, message: str) -> None:
        now, activity = time.monotonic(), message.translate(dict.fromkeys(b"0123456789"))
        if not message.endswith(f": {DONE}") and now - self._shown.get(activity, -math.inf) > _LOG_INTERVAL:
            self._shown[activity] = now
            line = f"[{now - self._started:4.0f}s] {printable(message)}\n"
            print(line, end="", file=sys.stderr, flush=True)  # one write, so that lines do not mix


class Bars(Quiet):
    def __init__(self) -> None:
        from rich import console, progress, table  # late, since it takes a tenth of a second

        def text(field: str, ratio: int) -> Any:
            column = table.Column(ratio=ratio, no_wrap=True)
            return progress.TextColumn(f"{{task.fields[{field}]}}", markup=False, table_column=column)

        self._bars = progress.Progress(
            *(text("side", 2), progress.BarColumn(20), progress.TimeRemainingColumn(), text("doing", 2)),
            console=console.Console(file=sys.stderr),
            transient=True,
            expand=True,
            speed_estimate_period=600,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._tasks: dict[str, Any] = {}  # by side, the one that spoke last at the end
        self._stages: dict[str, str] = {}
        self._lock = threading.RLock()

    def __call__(self, message: str) -> None:
        side, _, doing = printable(message).rpartition(": ")
        counted, stage = _COUNTED.search(doing), doing.translate(dict.fromkeys(b"0123456789"))
        share = counted and (int(counted[3]) / 100 if counted[3] else (int(counted[1]) - 1) / int(counted[2]))
        with self._lock:
            if side not in self._tasks:
                self._tasks[side] = self._bars.add_task("", total=None, side=side, doing=doing)
            self._tasks[side] = task = self._tasks.pop(side)
            if counted and self._stages.get(side) != stage:  # time left is reckoned for each stage
                self._stages[side] = stage
                self._bars.reset(task, total=1, side=side, doing=doing)
            self._bars.update(task, completed=share, doing=doing)
            if doing == DONE:
                self._bars.remove_task(self._tasks.pop(side))
                self._stages.pop(side, None)
            while len(self._tasks) > _MOST_BARS:
                self._bars.remove_task(self._tasks.pop(next(iter(self._tasks))))
            self._bars.start()

    def say(self, text: str) -> None:
        with self._lock:
            self.clear()
            super().say(text)

    def clear(self) -> None:
        self._bars.stop()


@contextmanager
def show_progress(quiet: bool) -> Iterator[Quiet]:
    display = Quiet() if quiet else Bars() if sys.stderr.isatty() else Lines()
    try:
        yield display
    finally:
        display.clear()
