"""A part is one ingredient of a mode, such as compiling or graph capture."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from graphparity.base.environment import without_secrets
from graphparity.base.serving import Serving


class Stage(IntEnum):
    """What a part changes. Stages apply in this order, however the spec was written."""

    LAUNCH = 1  # how many processes run
    MODEL = 2  # the module
    STEP = 3  # wraps a tensor function
    CAPTURE = 4  # wraps a tensor function, for decode only
    LOOP = 5  # what a request asks of the next step
    ENGINE = 6  # stands alone
    SCHEDULE = 7  # which requests share a step, and where their state lives


@dataclass(frozen=True)
class Traits:
    """Properties of a mode that the workload is built to exercise, such as its padding buckets."""

    buckets: tuple[int, ...] = ()  # the batch sizes that it pads to
    draft_length: int = 0  # the most tokens proposed at once
    costly_shapes: bool = False  # every new shape is compiled again
    whole_requests: bool = False  # it answers requests, and gives no scores for a prompt's positions
    serving: Serving | None = None  # its scheduler's settings

    @staticmethod
    def merged(each: Sequence["Traits"]) -> "Traits":
        """The union of these traits, so that one workload exercises every mode."""
        return Traits(
            buckets=tuple(sorted({size for traits in each for size in traits.buckets})),
            draft_length=max((traits.draft_length for traits in each), default=0),
            costly_shapes=any(traits.costly_shapes for traits in each),
            whole_requests=any(traits.whole_requests for traits in each),
            serving=next((traits.serving for traits in each if traits.serving), None),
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
    _unnamed: ClassVar[str] = ""  # the argument that its canonical string gives without a name
    _always_written: ClassVar[tuple[str, ...]] = ()  # arguments that it gives even at their defaults
    runner: ClassVar[str | None] = None  # "package.module:Class", in place of the in-process runner

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def processes(self) -> int:
        """How many ranks a launch part runs the mode on, with a device each."""
        return 1

    @property
    def draft_model(self) -> str | None:
        """The model whose proposals it verifies. A sampled check looks for a bias towards or against it."""
        return None

    def refuse(self, mode: Any) -> None:
        """Raise UsageError if this part cannot work within this `Mode`."""

    def preflight(self, spec: Any) -> None:
        """In a worker, before any weights load: raise UsageError or Unavailable for this `RunSpec`."""

    def apply(self, subject: Any, site: Any) -> Any:
        """In the worker: return the stage's subject (a model, function or loop) with this part applied."""
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults, less any secret variables."""
        fields = [field for field in dataclasses.fields(self) if field.init]
        written: dict[str, Any] = {}
        for field in sorted(fields, key=lambda field: bool(field.kw_only)):
            value = getattr(self, field.name)
            if field.metadata.get("variables"):
                value = without_secrets(value)
            if field.metadata.get("rest"):
                written |= dict(sorted(value.items()))
            elif value != _default(field) or field.name in self._always_written:
                written[field.name] = value
        return written

    @property
    def former_spellings(self) -> tuple[str, ...]:
        """Other strings that a release printed for this same part. Stored files may hold them."""
        return ()

    def __str__(self) -> str:
        each = self.arguments().items()
        written = ", ".join(f"{key}=" * (key != self._unnamed) + literal(value) for key, value in each)
        return f"{self.name}({written})" if written else self.name


def literal(value: Any) -> str:
    """A value as a literal in a mode spec."""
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
