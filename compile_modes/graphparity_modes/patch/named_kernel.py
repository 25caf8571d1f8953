"""Proof that a patch took effect: the callable that `proof=` names ran, and returned, in compared steps."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any

from graphparity.base.dotted import resolve
from graphparity.errors import CouldNotRun, UsageError
from graphparity.mode import Part, Stage
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private


class NamedKernel:
    """Marks each step in which the kernel returned, and excuses the others."""

    def __init__(self, part: Part, reference: str, site: Site) -> None:
        self._part, self._reference, self._site = part, reference, site
        self.returned = False  # a plain attribute, which compiled code too can set
        self._phases: dict[str, bool] = {}  # whether it returned in each
        self._step_parts = set(map(str, site.spec.mode.at(Stage.STEP) if site.spec else ()))

    def watch(self) -> None:
        try:
            kernel = resolve(self._reference)
        except (UsageError, CouldNotRun) as failure:  # a missing extension is the usual cause
            self._site.doubt(f"the proof of {self._part} cannot have run: {failure}")
            return
        self._wrap(kernel)
        self._site.log.watchers.append(self._watch_step)
        self._site.log.closers.append(self._close)

    def _wrap(self, kernel: Any) -> None:
        if inspect.isclass(kernel) or not callable(kernel):
            raise UsageError(
                f"proof={self._reference!r} is no function; name one, a method or a Triton kernel"
            )
        if bodies := private.custom_op_bodies(kernel):
            bodies.update({device: self._watched(body) for device, body in bodies.items()})
        elif hasattr(kernel, "run") and hasattr(kernel, "__getitem__"):  # Triton's kernel[grid](...)
            kernel.run = self._watched(kernel.run)
        else:
            holders = gc.get_referrers(kernel)  # before the wrapper becomes one of them
            watched = self._watched(kernel)
            for holder in holders:
                _rebind(holder, kernel, watched)
            self._assign(watched)

    def _assign(self, watched: Callable[..., Any]) -> None:
        module, _, path = self._reference.partition(":")
        parent, _, name = path.rpartition(".")
        owner = resolve(f"{module}:{parent}") if parent else sys.modules[module]
        unbound = inspect.isclass(owner) and not inspect.isfunction(inspect.getattr_static(owner, name))
        setattr(owner, name, staticmethod(watched) if unbound else watched)

    def _watched(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(kernel)
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = kernel(*args, **kwargs)
            self.returned = True
            return output

        return watched

    @contextmanager
    def _watch_step(self) -> Iterator[None]:
        self.returned, marks = False, self._site.log.marks
        yield
        # In a step that the compiler sat out, it shows nothing of what compiled steps run.
        proved = self.returned and marks.excused.isdisjoint(self._step_parts)
        (self._site.mark if proved else self._site.excuse)(self._part)
        if marks.phase:  # a replay has the mark of its capture
            self._phases[marks.phase] = self._phases.get(marks.phase, False) or str(self._part) in marks.ran

    def _close(self) -> None:
        if not any(self._phases.values()):
            self._site.doubt(f"{self._reference} never ran and returned; look for a fallback around it")
        elif idle := [phase for phase, ran in self._phases.items() if not ran]:
            self._site.note(f"{self._reference} never ran in {idle[0]}")


def _rebind(holder: Any, kernel: Any, watched: Any) -> None:
    """Put the wrapper where the kernel was imported, registered, enclosed or made a default argument."""
    if type(holder) is dict:
        holder.update({key: watched for key, value in holder.items() if value is kernel})
    elif type(holder) is list:
        holder[:] = [watched if value is kernel else value for value in holder]
    elif type(holder) is CellType:
        holder.cell_contents = watched
    elif type(holder) is tuple:
        swapped = tuple(watched if value is kernel else value for value in holder)
        for outer in gc.get_referrers(holder):
            if inspect.isfunction(outer) and outer.__defaults__ is holder:
                outer.__defaults__ = swapped
            elif type(outer) is dict:
                _rebind(outer, holder, swapped)
