from dataclasses import dataclass
from typing import Any

from graphparity.errors import UsageError, unknown
from graphparity.mode import Part, Stage
from graphparity.runner import RunSpec
from graphparity_modes.inprocess.site import Site


@dataclass(frozen=True)
class Inject(Part):
    """One of the audit's faults or harmless changes, to see what a check makes of it."""

    name = "inject"
    stage = Stage.MODEL
    example = 'inject("stale-padding")+graph'
    repeats = True
    _unnamed = "change"

    change: str
    size: float | None = None

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.faults.library import catalogue

        if self.change not in (library := catalogue()):
            raise unknown("fault", self.change, library)
        if self.size is not None and not library[self.change].sizes:
            raise UsageError(f"{self.change} has no size; remove it")

    def apply(self, subject: Any, site: Site) -> Any:
        from graphparity_modes.faults.library import inject

        inject(self, self.change, self.size, subject, site)
        return subject
