"""A mode is one way to execute a model: a set of parts, applied stage by stage."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from graphparity.base import registry
from graphparity.base.errors import UsageError
from graphparity.base.part import Part, Stage, Traits
from graphparity.base.part_spec import parse_parts


@dataclass(frozen=True)
class Mode:
    """Parts in stage order. `str(mode)` is its one canonical spelling."""

    parts: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(sorted(self.parts, key=lambda part: part.stage)))
        for stage in Stage:
            alone = [part for part in self.at(stage) if not part.repeats]
            if len(alone) > 1:
                raise UsageError(
                    f"{alone[0]} and {alone[1]} cannot be combined: both are "
                    f"{stage.name.lower()} parts; check them as two modes"
                )
        if (engines := self.at(Stage.ENGINE)) and len(self.parts) > 1:
            raise UsageError(f"{engines[0].name} is an engine and stands alone; set its own options instead")
        for part in self.parts:
            part.refuse(self)

    def at(self, stage: Stage) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.stage is stage)

    @property
    def traits(self) -> Traits:
        engine = Traits(whole_requests=bool(self.at(Stage.ENGINE)))
        return Traits.merged([engine, *(part.traits for part in self.parts)])

    @property
    def processes(self) -> int:
        return max((part.processes for part in self.at(Stage.LAUNCH)), default=1)

    @property
    def runner(self) -> str:
        usual = registry.RANKED_RUNNER if self.processes > 1 else registry.MODEL_RUNNER
        return next((part.runner for part in self.parts if part.runner), usual)

    @property
    def engine(self) -> str:
        return next((part.name for part in self.at(Stage.ENGINE)), registry.IN_PROCESS_ENGINE)

    def __str__(self) -> str:
        return "+".join(map(str, self.parts)) or registry.PLAIN

    @property
    def spellings(self) -> list[str]:
        """The canonical string, and then every other that a stored file may hold for this mode."""
        each = ((str(part), *part.former_spellings) for part in self.parts)
        return ["+".join(choice) or registry.PLAIN for choice in product(*each)]

    @property
    def short_name(self) -> str:
        return "+".join(part.name for part in self.parts) or registry.PLAIN

    def to_data(self) -> str:
        return str(self)

    @staticmethod
    def from_data(data: Any) -> "Mode":
        return parse_mode(data)


def parse_mode(spec: str | Mode) -> Mode:
    return spec if isinstance(spec, Mode) else Mode(parse_parts(spec))


def canonical(stored: str) -> str:
    """The canonical string of a mode read from a file. Text that does not parse comes back unchanged."""
    try:
        return str(parse_mode(stored))
    except UsageError:
        return stored
