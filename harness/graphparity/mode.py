"""A mode is one way to execute a model: a set of parts, applied stage by stage."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from graphparity import registry
from graphparity.errors import UsageError


class Stage(IntEnum):
    """What a part changes. Stages apply in this order, however the spec was written."""

    LAUNCH = 1  # how many processes run
    MODEL = 2  # the module
    STEP = 3  # wraps a tensor function
    CAPTURE = 4  # wraps a tensor function, for decode only
    LOOP = 5  # who calls the step
    ENGINE = 6  # stands alone


@dataclass(frozen=True)
class Traits:
    """What a mode says about itself, so that the workload can aim at its edges."""

    buckets: tuple[int, ...] = ()  # the batch sizes that it pads to
    draft_length: int = 0  # the most tokens proposed at once
    costly_shapes: bool = False  # every new shape is compiled again

    @staticmethod
    def merged(each: Sequence["Traits"]) -> "Traits":
        """The edges of them all."""
        return Traits(
            buckets=tuple(sorted({size for traits in each for size in traits.buckets})),
            draft_length=max((traits.draft_length for traits in each), default=0),
            costly_shapes=any(traits.costly_shapes for traits in each),
        )


@dataclass(frozen=True)
class Part:
    """One ingredient of a mode. A subclass's fields are the arguments of its spec.

    Its module is imported while the spec is parsed, so it should import torch only inside methods.
    The first line of its docstring is what `graphparity modes` prints.
    """

    name: ClassVar[str]
    stage: ClassVar[Stage]
    example: ClassVar[str] = ""
    repeats: ClassVar[bool] = False  # may stand more than once in a mode, in written order
    runner: ClassVar[str | None] = None  # replaces the in-process runner

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def processes(self) -> int:
        """How many ranks a launch part runs the mode on, with a device each."""
        return 1

    def refuse(self, mode: "Mode") -> None:
        """Raise UsageError if this part cannot work within `mode`."""

    def preflight(self, spec: Any) -> None:
        """In a worker, before any weights load: raise UsageError or Unavailable for this `RunSpec`."""

    def apply(self, subject: Any, site: Any) -> Any:
        """In the worker: return the stage's subject (a model, function or loop) with this part applied."""
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        fields = [field for field in dataclasses.fields(self) if field.init]
        written: dict[str, Any] = {}
        for field in sorted(fields, key=lambda field: bool(field.kw_only)):
            if field.metadata.get("rest"):
                written |= dict(sorted(getattr(self, field.name).items()))
            elif (value := getattr(self, field.name)) != _default(field):
                written[field.name] = value
        return written

    def __str__(self) -> str:
        written = ", ".join(f"{key}={literal(value)}" for key, value in self.arguments().items())
        return f"{self.name}({written})" if written else self.name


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
        return Traits.merged([part.traits for part in self.parts])

    @property
    def processes(self) -> int:
        return max((part.processes for part in self.at(Stage.LAUNCH)), default=1)

    @property
    def runner(self) -> str:
        return next((part.runner for part in self.parts if part.runner), registry.MODEL_RUNNER)

    @property
    def engine(self) -> str:
        return next((part.name for part in self.at(Stage.ENGINE)), registry.IN_PROCESS_ENGINE)

    def __str__(self) -> str:
        return "+".join(map(str, self.parts)) or registry.PLAIN

    def to_data(self) -> str:
        return str(self)

    @staticmethod
    def from_data(data: Any) -> "Mode":
        from graphparity.mode_spec import parse_mode  # the parser builds Modes

        return parse_mode(data)


def literal(value: Any) -> str:
    """A value as a spec spells it."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        pairs = sorted((literal(key), literal(item)) for key, item in value.items())
        return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
    return repr(value)


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
