"""Lets a capture on a CPU record kernels that bypass torch's dispatcher."""

from collections.abc import Callable
from typing import Any

from graphparity_modes.machine import private


class RecordingMode(private.DispatchMode):
    """A dispatch mode that records calls for a later replay."""

    def launch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def call_opaque(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that bypasses the dispatcher. A capture records one call, with frozen arguments."""
    tape = next((mode for mode in private.active_dispatch_modes() if isinstance(mode, RecordingMode)), None)
    if tape is None:
        return function(*args, **kwargs)
    with private.without_dispatch_modes():
        return tape.launch(function, args, kwargs)
