"""Progress on standard error: a bar for each side on a terminal, and a line each minute in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphparity.base.words import News, printable

_LOG_INTERVAL = 60.0
_MOST_BARS = 6


class Quiet:
    def __call__(self, news: News) -> None:
        """Show what a side is doing."""

    def say(self, text: str) -> None:
        """Print to standard output, clear of any bars."""
        print(text, flush=True)

    def clear(self) -> None:
        """Take away any bars."""


class Lines(Quiet):
    """Each verdict is a line on standard output, so a log needs only a sign of life between them."""

    def __init__(self) -> None:
        self._started, self._latest, self._ended = time.monotonic(), News("starting"), threading.Event()
        threading.Thread(target=self._show_life, daemon=True).start()

    def __call__(self, news: News) -> None:
        self._latest = self._latest if news.done else news

    def _show_life(self) -> None:
        while not self._ended.wait(_LOG_INTERVAL):
            line = f"[{time.monotonic() - self._started:4.0f}s] {printable(str(self._latest))}\n"
            print(line, end="", file=sys.stderr, flush=True)  # one write, so that lines do not mix

    def clear(self) -> None:
        self._ended.set()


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

    def __call__(self, news: News) -> None:
        side, doing = printable(news.side), printable(news.doing)
        with self._lock:
            if side not in self._tasks:
                self._tasks[side] = self._bars.add_task("", total=None, side=side, doing=doing)
            self._tasks[side] = task = self._tasks.pop(side)
            # The time left is reckoned for each activity.
            if news.share is not None and self._stages.get(side) != news.activity:
                self._stages[side] = news.activity
                self._bars.reset(task, total=1, side=side, doing=doing)
            self._bars.update(task, completed=news.share, doing=doing)
            if news.done:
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
