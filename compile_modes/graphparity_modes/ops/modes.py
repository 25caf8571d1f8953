"""A mode as a candidate: its parts, applied to the reference."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from graphparity.errors import UsageError
from graphparity.mode import Mode, Part
from graphparity_modes.parts.graph import Graph
from graphparity_modes.site import Site


class ModeFunction:
    """The reference under every part but `graph`, whose place is taken by the replay of an op check."""

    def __init__(self, mode: Mode, reference: Callable[..., Any], site: Site) -> None:
        self.site = site
        self.graph: Part | None = None
        self.parts = [part for part in mode.parts if not isinstance(part, Graph)]
        for part in mode.parts:
            if isinstance(part, Graph):
                if part.sizes is not None:
                    raise UsageError(
                        "an op has no batch to pad, so it is captured as it is; write graph alone"
                    )
                self.graph = part
        self._function = _with_own_code(reference)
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
    """Dynamo keeps graphs, and counts them toward its limit, on a code object. This one is new."""

    def op(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return FunctionType(op.__code__.replace(), op.__globals__, closure=op.__closure__)
