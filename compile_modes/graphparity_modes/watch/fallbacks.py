"""Signs that the user's code fell back: a failure that it caught, or a kernel that it only names.

Such code computes the right numbers by other ops, so neither its numbers nor its ops give it away.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

import graphparity
import graphparity_modes
from graphparity.base.dotted import is_installed
from graphparity.errors import first_line
from graphparity_modes.watch.imports import failed_imports

_OURS = tuple(f"{package.__path__[0]}/" for package in (graphparity, graphparity_modes))
# Code that tries two names in one of these is coping with their versions, and has lost no kernel.
_PLAIN_PACKAGES = {
    "torch",
    "transformers",
    "numpy",
    "typing_extensions",
    "packaging",
    *sys.stdlib_module_names,
}
_LOADERS, _OPERATORS = ("/ctypes/", "/cpp_extension.py"), "/torch/_ops.py"
_FIND_SPEC = find_spec.__code__
_ORDINARY = (LookupError, AttributeError, StopIteration)  # Python's own ways to ask a question


@dataclass(frozen=True)
class Caught:
    what: str
    file: str
    line: int
    is_missing: bool  # a kernel could not be loaded, as opposed to refusing one call

    def __str__(self) -> str:
        return f"{self.what} at {Path(self.file).name}:{self.line}"


def own_files(target: str) -> Callable[[str], bool]:
    """A test for the user's own files, and those of the installed package that `target` names."""
    package = f"-packages/{target.partition(':')[0].partition('.')[0]}"

    def is_own(file: str) -> bool:
        is_named = f"{package}/" in file or f"{package}." in file
        return file.startswith("/") and not file.startswith(_OURS) and (is_named or not is_installed(file))

    return cache(is_own)


class Fallbacks:
    def __init__(self, target: str = "") -> None:
        self._is_own = own_files(target)
        self._caught: dict[Caught, None] = {}
        self._read: set[CodeType] = set()
        self._names = False
        self.missing: dict[Caught, None] = {}  # in any block so far
        self.kernels: set[str] = set()  # that the code of a step names

    @contextmanager
    def watching(self, names: bool = False) -> Iterator[dict[Caught, None]]:
        """Gives what was raised in the user's code. If the block ends well, each of those was caught."""
        tracer, self._caught, self._names = sys.gettrace(), {}, names
        sys.settrace(self._see_call)
        try:
            yield self._caught
        finally:
            sys.settrace(tracer)
            self.missing |= {each: None for each in self._caught if each.is_missing}

    def _see_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code is _FIND_SPEC and frame.f_back and self._is_own(frame.f_back.f_code.co_filename):
            return self._see_search
        if not self._is_own(frame.f_code.co_filename):
            return None
        if self._names and frame.f_code not in self._read:
            enclosed = [frame.f_locals.get(name) for name in frame.f_code.co_freevars]
            self._read_names(frame.f_code, frame.f_globals, enclosed)
        frame.f_trace_lines = False
        return self._see_exception

    def _see_search(self, frame: FrameType, event: str, found: Any) -> Any:
        if (
            event == "return"
            and found is None
            and frame.f_back
            and not _is_plain(name := frame.f_locals["name"])
        ):
            place = frame.f_back.f_code.co_filename, frame.f_back.f_lineno
            self._caught[Caught(f"a failed search for {name}", *place, is_missing=True)] = None
        return self._see_search

    def _see_exception(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and isinstance(error := argument[1], Exception):
            files = [each.f_code.co_filename for each, _ in walk_tb(argument[2])]
            loaders = (*_LOADERS, *[_OPERATORS] * isinstance(error, AttributeError))
            is_missing = isinstance(error, ImportError) or any(
                name in file for file in files for name in loaders
            )
            is_shim = (
                isinstance(error, ImportError) and (error.name or "").partition(".")[0] in _PLAIN_PACKAGES
            )
            if not is_shim and (is_missing or not isinstance(error, _ORDINARY)):
                self._caught[
                    Caught(first_line(error), frame.f_code.co_filename, frame.f_lineno, is_missing)
                ] = None
        return self._see_exception

    def _read_names(self, code: CodeType, scope: dict[str, Any], enclosed: list[Any]) -> None:
        """Find the kernels that this code could reach, through the user's functions too."""
        self._read.add(code)
        for name, line, signs in failed_imports(code.co_filename, scope.get("__package__")):
            if not (_is_plain(name) or signs.isdisjoint(code.co_names)):
                self._caught[
                    Caught(f"a failed import of {name}", code.co_filename, line, is_missing=True)
                ] = None
        values: list[Any] = [*enclosed, *(scope.get(name) for name in code.co_names)]
        owners = [
            vars(each) for each in values if isinstance(each, ModuleType) and not _is_plain(each.__name__)
        ]
        values += [owner.get(name) for owner in owners for name in code.co_names]
        for value in values:
            if inspect.isclass(value) and issubclass(value, torch.autograd.Function):
                value = value.forward
            if type(value).__module__.startswith("triton.runtime") and hasattr(value, "run"):
                while not hasattr(value, "__name__"):  # an autotuner, or a heuristic
                    value = value.fn
                self.kernels.add(value.__name__)
            elif inspect.isbuiltin(value) and value.__module__ and not _is_plain(value.__module__):
                self.kernels.add(value.__qualname__)
            elif (
                inspect.isfunction(value)
                and value.__code__ not in self._read
                and self._is_own(value.__code__.co_filename)
            ):
                self._read_names(value.__code__, value.__globals__, [])


def _is_plain(module: str) -> bool:
    return module.partition(".")[0] in _PLAIN_PACKAGES
