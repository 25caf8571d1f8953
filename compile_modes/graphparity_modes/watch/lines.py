"""What the user's own code shows as it runs: its constants, and which of its lines ran."""

import ast
import itertools
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from graphparity.base.words import first_few
from graphparity.outside import PACKAGES
from graphparity.stats.constants import EDGE_CONSTANTS
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine.memory import without_collection
from graphparity_modes.watch.fallbacks import own_files

_LIBRARIES = {"torch", "triton", "numpy", "sympy", "einops", *PACKAGES, *sys.stdlib_module_names}
_REFUSALS = ("raise ", "assert ")
_MOST_SHOWN = 6
_FIRST_STEPS = 16  # by then, both prefill and decode have shown which functions they call


class TooCostly(BaseException):
    """A derived input ran past its count of lines. A BaseException, so that no launcher swallows it."""


def is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


@cache
def _continuations(file: str) -> frozenset[int]:
    """The lines on which no statement begins."""
    lines = linecache.getlines(file)
    try:
        starts = {node.lineno for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.stmt)}
    except SyntaxError:  # a notebook's cell, or a file that was edited since
        return frozenset()
    return frozenset(range(1, len(lines) + 1)) - starts


class LineCounter:
    """Counts the lines that run in the user's Python, and in Triton kernels that are interpreted."""

    def __init__(self, is_own: Callable[[str], bool] = lambda file: True) -> None:
        self._is_own = is_own
        self.count, self._limit = 0, sys.maxsize
        self.constants: dict[int, None] = {}
        self._last = "", 0
        self._codes: set[CodeType] = set()
        self._ran: dict[str, set[int]] = defaultdict(set)

    @contextmanager
    def counting(self, most: int = sys.maxsize // 2) -> Iterator[None]:
        tracer, self._limit = sys.gettrace(), self.count + most
        with without_collection():  # or other libraries' callbacks would count as the user's code
            sys.settrace(self._see_call)
            try:
                yield
            finally:
                sys.settrace(tracer)

    @property
    def reached(self) -> int:
        return sum(map(len, self._ran.values()))

    def unreached(self) -> list[str]:
        """As `file:line`, where a stretch begins that never ran in a function that did."""
        places = set()
        for code in self._codes:
            file, was_run = code.co_filename, True
            for line in sorted({n for _, _, n in code.co_lines() if n and n > code.co_firstlineno}):
                text = linecache.getline(file, line).strip()
                if was_run and line not in self._ran[file] and text and not text.startswith(_REFUSALS):
                    places.add((Path(file).name, line))
                was_run = line in self._ran[file]
        return [f"{file}:{line}" for file, line in sorted(places)]

    @property
    def gaps(self) -> tuple[str, ...]:
        places = self.unreached()
        return (f"code that never ran, from {first_few(places, _MOST_SHOWN)}",) * bool(places)

    def _see_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if (
            is_library(frame)
            or frame.f_code.co_name == "<module>"
            or not self._is_own(frame.f_code.co_filename)
        ):
            return None
        if (code := frame.f_code) not in self._codes:
            self._codes.add(code)
            # A kernel's tiles are its parameters in capitals, and a tuning table is a global.
            tiles = [value for name, value in frame.f_locals.items() if name.isupper()]
            self._read([*code.co_consts, *tiles, *map(frame.f_globals.get, code.co_names)])
        return self._see_line

    def _see_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            file, line = place = frame.f_code.co_filename, frame.f_lineno
            self._ran[file].add(line)
            # A statement counts once, however it is wrapped, so that formatting changes no verdict.
            if place != self._last and line not in _continuations(file):
                self.count, self._last = self.count + 1, place
            if self.count > self._limit:
                raise TooCostly
        return self._see_line

    def _read(self, values: list[Any], depth: int = 0) -> None:
        for value in values:
            value = value.value if type(value).__name__ == "constexpr" else value
            if type(value) is int and value in EDGE_CONSTANTS:
                self.constants[value] = None
            elif isinstance(value, Mapping | list | tuple) and depth < 2 and len(value) <= 64:
                self._read(list(value), depth + 1)


def note_unreached(site: Site, target: str) -> None:
    """Follow the steps through the code that `target` names, and say at the end what they left out."""
    lines, steps = LineCounter(own_files(target)), itertools.count()

    def watching() -> AbstractContextManager[None]:
        """Tracing slows every call, so it ends once no line is left to reach."""
        return lines.counting() if next(steps) < _FIRST_STEPS or lines.gaps else nullcontext()

    def tell() -> None:
        for gap in lines.gaps:
            site.note(f"{target} has {gap}")

    site.log.watchers.append(watching)
    site.log.closers.append(tell)
