"""Proof that a patch took effect: a difference from the stock model, or a call of a named kernel."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from graphparity.base.dotted import resolve
from graphparity.base.errors import CouldNotRun, UsageError
from graphparity.base.part import Part, Stage
from graphparity.base.text import plural
from graphparity.base.workload import Batch
from graphparity_modes.inprocess.site import Site
from graphparity_modes.patch.probe import Differences, Probe

_SHOWN_MODULES = 4


class ByDifference:
    """Made from the stock model, and then shown the patched one."""

    def __init__(
        self, part: Part, target: str, site: Site, probe: Probe, model: Any, repeatable: bool
    ) -> None:
        self._part, self._target, self._site, self._probe = part, target, site, probe
        self._repeatable = repeatable
        self._stock = {batch: probe.watch(model, batch) for batch in probe.sample}

    def compare(self, model: Any) -> None:
        found = Differences()
        for batch in self._stock:
            if not found.everywhere:
                self._compare_batch(model, batch, found)
        report(self._part, self._site, f"{', '.join(found.kinds) or 'nothing'} ({self._target})")
        if not found.kinds:
            self._site.doubt(
                f"{self._part} changed nothing: steps have the same computing ops, kernel launches and "
                'numbers as before, as when a kernel falls back; name the kernel with proof="pkg:kernel", '
                "or add waive_evidence=True"
            )
            return
        for phase in (phase for phase, differs in found.phases.items() if not differs):
            self._site.note(f"{self._target} showed no difference in {phase}")
        if idle := sorted(name for name, differs in found.modules.items() if not differs):
            more = f" and {len(idle) - _SHOWN_MODULES} more" * (len(idle) > _SHOWN_MODULES)
            self._site.counts(self._part).setdefault("unchanged_modules", []).extend(idle)
            self._site.note(
                f"of the {plural(len(found.modules), 'module')} that {self._target} patched, these ran the "
                f"stock ops, and may have fallen back: {', '.join(idle[:_SHOWN_MODULES])}{more}"
            )

    def _compare_batch(self, model: Any, batch: Batch, found: Differences) -> None:
        again = functools.cache(lambda: self._probe.watch(model, batch))
        for phase, after in self._probe.watch(model, batch).items():
            before = self._stock[batch][phase]
            differ = self._repeatable and after.numbers != before.numbers
            # Some kernels add in another order at every call, though only for large inputs.
            found.add(phase, before, after, differ and again()[phase].numbers == after.numbers)


def report(part: Part, site: Site, change: str) -> None:
    site.counts(part).setdefault("changed", []).append(change)


class ByCall:
    """Marks each step in which the named callable returned."""

    def __init__(self, part: Part, reference: str, site: Site) -> None:
        self._part, self._reference, self._site = part, reference, site
        self.returned = False  # a plain attribute, which compiled code too can set
        self._ever = False
        self._step_parts = set(map(str, site.spec.mode.at(Stage.STEP) if site.spec else ()))
        try:
            kernel = resolve(reference)
        except (UsageError, CouldNotRun, ImportError) as failure:  # a missing extension is the usual cause
            site.doubt(f"the proof of {part} cannot have run: {failure}")
            return
        self._wrap(kernel)
        site.log.watchers.append(self._watch_step)
        site.log.closers.append(self._close)

    def _wrap(self, kernel: Any) -> None:
        if inspect.isclass(kernel) or not callable(kernel):
            raise UsageError(
                f"proof={self._reference!r} is no function; name one, a method or a Triton kernel"
            )
        if hasattr(kernel, "run") and hasattr(kernel, "__getitem__"):  # Triton's kernel[grid](...)
            kernel.run = self._watched(kernel.run)
            return
        watched = self._watched(kernel)
        # Whoever imported or registered the kernel holds it in a dict of their own.
        for holder in gc.get_referrers(kernel):
            if type(holder) is dict and holder is not vars(watched):
                holder.update({key: watched for key, value in holder.items() if value is kernel})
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
        self.returned = False
        yield
        # In a step that the compiler sat out, it shows nothing of what compiled steps run.
        proved = self.returned and self._site.log.marks.excused.isdisjoint(self._step_parts)
        self._ever |= proved
        (self._site.mark if proved else self._site.excuse)(self._part)

    def _close(self) -> None:
        if not self._ever:
            self._site.doubt(f"{self._reference} never ran and returned; look for a fallback around it")
