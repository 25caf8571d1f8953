"""What a side's own code shows as it runs: its constants, its lines, and what it does with its tensors."""

import ast
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphparity.outside import PACKAGES
from graphparity.stats.constants import EDGE_CONSTANTS
from graphparity_modes.machine.storage import is_strided, tensors_in

_LIBRARIES = {"torch", "triton", "numpy", "sympy", "einops", *PACKAGES, *sys.stdlib_module_names}
_REFUSALS = ("raise ", "assert ")
_LOOKS_AT_FORM = {"__get__", "__len__", "size", "dim", "stride", "numel", "is_contiguous"}
_WRITES_BY_INDEX = ("scatter", "index_put", "index_copy", "__setitem__")


class TooCostly(BaseException):
    """A derived input ran past its count of lines. A BaseException, so that no launcher swallows it."""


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

    def __init__(self) -> None:
        self.count, self._limit = 0, sys.maxsize
        self.constants: dict[int, None] = {}
        self._last = "", 0
        self._codes: set[CodeType] = set()
        self._ran: dict[str, set[int]] = defaultdict(set)

    @contextmanager
    def counting(self, most: int = sys.maxsize // 2) -> Iterator[None]:
        tracer, self._limit = sys.gettrace(), self.count + most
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

    def _see_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _LIBRARIES or frame.f_code.co_name == "<module>":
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


class Uses(TorchFunctionMode):
    """Which storages a call looks into, the sizes of what it makes, and whether it writes by index."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[torch.UntypedStorage] = set()
        self.sizes: set[int] = set()
        self.largest, self.writes_by_index = 0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, output = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        made = [x for x in tensors_in(output) if is_strided(x)]
        if made or name not in _LOOKS_AT_FORM:
            self.storages |= {x.untyped_storage() for x in tensors_in((args, kwargs)) if is_strided(x)}
        self.sizes.update(size for x in made for size in x.shape)
        self.largest = max([self.largest, *(x.numel() for x in made)])
        if "attention" in name and len(args) > 1 and made:  # it computes every score, and keeps none
            self.largest = max(self.largest, args[0][..., 0].numel() * args[1].shape[-2])
        self.writes_by_index |= any(word in name for word in _WRITES_BY_INDEX)
        return output
