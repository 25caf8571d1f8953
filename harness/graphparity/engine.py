"""An engine is a part that stands alone, and runs the model by its own means."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from graphparity.errors import UsageError
from graphparity.mode import Mode, Part, Stage

_SECRET_NAME = re.compile(r"(^|_)(API_KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Engine(Part):
    """Its runner reports `Trace.features`: what the engine itself shows that it used."""

    stage = Stage.ENGINE
    # Otherwise its worker starts bare: it sees every accelerator, and imports torch only if it must.
    preloads: ClassVar[bool] = False

    env: dict[str, str | None] = field(default_factory=dict)  # for this side alone; None unsets
    # A field that does not change what runs is left out of ==, so that it cannot make a side differ
    # from its own reference.
    waive_evidence: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        require_plain_variables(self.env, f"{self.name}.env")

    @property
    def family(self) -> str | None:
        """Sides of one family share their rounding. None where only the running engine can say."""
        return self.name

    @property
    def follows_dtype(self) -> bool:
        """Whether the case's dtype decides what it computes in."""
        return True

    def own_reference(self) -> Mode:
        """The reference, where the user names none."""
        return Mode()


def engine_of(mode: Mode) -> Engine | None:
    return next((part for part in mode.parts if isinstance(part, Engine)), None)


def default_reference(modes: tuple[Mode, ...]) -> Mode:
    each = [engine.own_reference() if (engine := engine_of(mode)) else Mode() for mode in modes]
    if not all(reference.parts for reference in each):
        return Mode()
    if any(reference != each[0] for reference in each):
        raise UsageError("these modes have different eager references; name one with --reference")
    return each[0] if each else Mode()


def require_plain_variables(variables: dict[str, str | None], where: str) -> None:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + (value or ""):
            raise UsageError(f"{where}: {name!r} cannot be a variable; remove any = or NUL character")
        if value and _SECRET_NAME.search(name):
            raise UsageError(f"{where} is printed in every report; export {name} in the shell instead")
