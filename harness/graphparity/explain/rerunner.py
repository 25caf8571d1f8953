"""Runs a failed case again with another workload or mode, within a time budget."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from graphparity.base.words import News, Progress
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.checks.greedy import run_check
from graphparity.flow.baseline import Baseline, LiveBaseline, exactly
from graphparity.mode import Mode
from graphparity.results.check import Check


class OutOfTime(Exception):
    """The budget, or a stage's share of it, is spent."""


class Rerunner:
    def __init__(self, case: Case, budget: float, progress: Progress, casts: bool = False) -> None:
        """With `casts` the case is a twin that rightly rounds to half precision."""
        self._case, self._show, self._casts = case, progress, casts
        self._deadline = time.monotonic() + budget
        self._stage = ""
        self._baseline: tuple[Workload, Baseline] | None = None
        self.mode = case.modes[0]
        self.tries = 1  # how often a workload must pass to count as passing

    @property
    def case(self) -> Case:
        """The case with its timeout cut to the time left, so that a silent worker stops at the deadline."""
        self.require_time()
        return replace(
            self._case, timeout=min(self._case.timeout, math.ceil(self._deadline - time.monotonic()) + 1)
        )

    def require_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def progress(self, news: News) -> None:
        self.require_time()
        self._show(news.within(self._stage))

    @contextmanager
    def stage(self, name: str, share: float, cut_short: list[str]) -> Iterator[None]:
        """Give a stage this share of the time that is left, so that the later ones get some too."""
        end, now = self._deadline, time.monotonic()
        self._stage, self._deadline = name, now + share * (end - now)
        try:
            yield
        except OutOfTime:
            cut_short.append(name)
            self._baseline = None  # it would raise the same again
        finally:
            self._deadline = end

    def baseline(self, workload: Workload, fresh: bool = False) -> Baseline:
        if fresh or self._baseline is None or self._baseline[0] != workload:
            self._baseline = workload, LiveBaseline(self.case, exactly(workload), self.progress)
        return self._baseline[1]

    def run(self, workload: Workload, mode: Mode, fresh: bool = False) -> Check:
        baseline = self.baseline(workload, fresh)
        check = run_check(self.case, mode, baseline, self.progress, twin=self._casts).close()
        if not check.tally.steps:
            self.require_time()  # a worker that the deadline stopped says nothing of the fault
        return check

    def attempt(self, workload: Workload, mode: Mode | None = None) -> Check:
        """The first mismatch in `tries` runs, or else the last run."""
        for _ in range(self.tries):
            if (check := self.run(workload, mode or self.mode)).findings:
                break
        return check
