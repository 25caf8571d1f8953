"""The arguments of `compile`. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from graphparity.errors import UsageError
from graphparity.mode import Part


@dataclass(frozen=True)
class CompileSettings(Part):
    backend: str = "inductor"
    dynamic: bool | None = None
    fullgraph: bool = False
    mode: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.mode and self.options:
            raise UsageError("compile takes mode or options, not both, as torch.compile does; keep one")
