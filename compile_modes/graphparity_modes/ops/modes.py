"""A mode as a candidate: its parts, applied to the reference."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from graphparity.errors import UsageError
from graphparity.mode import Mode
from graphparity_modes.graph.part import Graph
from graphparity_modes.inprocess.site import Site


class ModeFunction:
    """The reference with a mode's parts applied, except `graph`, which the op check's own replay covers."""

    def __init__(self, mode: Mode, reference: Callable[..., Any], site: Site) -> None:
        self.site = site
        self.graph = next((part for part in mode.parts if isinstance(part, Graph)), None)
        self.parts = [part for part in mode.parts if part is not self.graph]
        if self.graph and self.graph.arguments():
            raise UsageError("an op has no batch to pad, so it is captured as it is; write graph alone")
        self._function = _with_own_code(reference)
        if self.parts and not _can_be_copied(getattr(reference, "__func__", reference)):
            site.note("it was called through a wrapper, whose order of inputs can hide a miscompile")
        for part in self.parts:
            self._function = part.apply(self._function, site)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.site.step() as marks:
            output = self._function(*args, **kwargs)
        for part in self.parts:
            if str(part) not in marks.ran:
                self.site.doubt(f"{part} never ran: the call was left to eager")
        return output


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give the function a new code object, since Dynamo caches graphs and counts recompiles on that.

    It is a copy where it can be. A wrapper can reorder the graph's inputs, and a miscompile can hang on that.
    """
    if isinstance(function, MethodType) and _can_be_copied(function.__func__):
        return MethodType(_copy(function.__func__), function.__self__)
    if _can_be_copied(function):
        return _copy(function)

    def op(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return _copy(op)


def _can_be_copied(function: Any) -> bool:
    """Whether copying is safe: torch recognises its own functions, and those it marked, by identity."""
    if not isinstance(function, FunctionType) or set(vars(function)) - {"__wrapped__"}:
        return False
    return str(function.__globals__.get("__name__")).partition(".")[0] != "torch"


def _copy(function: Any) -> FunctionType:
    code, defaults = function.__code__.replace(), function.__defaults__
    copy = FunctionType(code, function.__globals__, function.__name__, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
