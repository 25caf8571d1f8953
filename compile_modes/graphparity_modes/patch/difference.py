"""Proof that a patch took effect: its steps differ from the stock model's."""

import functools
from typing import Any

from graphparity.base.case import FULL_PRECISION
from graphparity.base.part import Part
from graphparity.base.text import plural
from graphparity.base.workload import Batch
from graphparity.flow.twin import HALF_CAST
from graphparity_modes.inprocess.site import Site
from graphparity_modes.patch.probe import Differences, Probe

_SHOWN_MODULES = 4


class StockSteps:
    """What the stock model does on a sample of the workload, for the patched one to be compared with."""

    def __init__(
        self, part: Part, target: str, site: Site, probe: Probe, model: Any, repeatable: bool
    ) -> None:
        self._part, self._target, self._site, self._probe = part, target, site, probe
        self._repeatable = repeatable
        self._stock = {batch: probe.watch(model, batch) for batch in probe.sample}

    def require_difference(self, model: Any) -> None:
        found = self._compare(model)
        self.report(", ".join(found.kinds) or "nothing")
        if not found.kinds:
            self._site.doubt(
                f"{self._part} changed nothing: steps have the same computing ops, kernel launches and "
                'numbers as before, as when a kernel falls back; name the kernel with proof="pkg:kernel", '
                "or add waive_evidence=True"
            )
            return
        for phase in (phase for phase, differs in found.phases.items() if not differs):
            self._site.note(f"{self._target} showed no difference in {phase}")
        self._name_idle(found)

    def name_idle_modules(self, model: Any) -> None:
        """Beside a named kernel. If no module differs, that kernel has the stock ops, and none stands out."""
        if any((found := self._compare(model)).modules.values()):
            self._name_idle(found)

    def report(self, change: str) -> None:
        self._site.counts(self._part).setdefault("changed", []).append(f"{change} ({self._target})")

    def _compare(self, model: Any) -> Differences:
        found = Differences()
        for batch in self._stock:
            if not found.everywhere:
                self._compare_batch(model, batch, found)
        self._name_cast(found)
        return found

    def _compare_batch(self, model: Any, batch: Batch, found: Differences) -> None:
        again = functools.cache(lambda: self._probe.watch(model, batch))
        for phase, after in self._probe.watch(model, batch).items():
            before = self._stock[batch][phase]
            differ = self._repeatable and after.numbers != before.numbers
            # Some kernels add in another order at every call, though only for large inputs.
            found.add(phase, before, after, differ and again()[phase].numbers == after.numbers)

    def _name_cast(self, found: Differences) -> None:
        if found.casts and self._site.spec and self._site.spec.case.dtype == FULL_PRECISION:
            ((module, dtype), line), *others = found.casts.items()
            more = f", and in {plural(len(others), 'more place')}" * bool(others)
            self._site.note(f"{HALF_CAST}: to {dtype} in {module or 'the model'} ({line}){more}")

    def _name_idle(self, found: Differences) -> None:
        if not (idle := sorted(name for name, differs in found.modules.items() if not differs)):
            return
        more = f" and {len(idle) - _SHOWN_MODULES} more" * (len(idle) > _SHOWN_MODULES)
        self._site.counts(self._part).setdefault("unchanged_modules", []).extend(idle)
        self._site.note(
            f"of the {plural(len(found.modules), 'module')} that {self._target} patched, these ran the "
            f"stock ops, and may have fallen back: {', '.join(idle[:_SHOWN_MODULES])}{more}"
        )
