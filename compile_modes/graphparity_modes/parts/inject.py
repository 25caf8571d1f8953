from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphparity.errors import UsageError, unknown
from graphparity.mode import Part, Stage, literal

if TYPE_CHECKING:
    from graphparity.runner import RunSpec
    from graphparity_modes.site import Site


@dataclass(frozen=True)
class Inject(Part):
    """One of the audit's faults or harmless changes, to see what a check makes of it."""

    name = "inject"
    stage = Stage.MODEL
    example = 'inject("stale-padding")+graph'
    repeats = True

    change: str
    size: float | None = None

    def __str__(self) -> str:
        size = "" if self.size is None else f", size={literal(self.size)}"
        return f"{self.name}({literal(self.change)}{size})"

    def preflight(self, spec: "RunSpec") -> None:
        from graphparity_modes.faults.library import catalogue

        if self.change not in (library := catalogue()):
            raise unknown("fault", self.change, library)
        if self.size is not None and not library[self.change].sizes:
            raise UsageError(f"{self.change} has no size; remove it")

    def apply(self, subject: Any, site: "Site") -> Any:
        from graphparity_modes.faults.library import inject

        inject(self, subject, site)
        return subject
