"""A mode is one way to execute a model: parts that apply stage by stage, and the spec that spells them."""

import ast
import dataclasses
import json
import reprlib
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from graphparity.base import registry
from graphparity.base.dotted import resolve
from graphparity.base.precisions import canonical_precision
from graphparity.base.schema import defaults_of, from_data
from graphparity.base.serving import Serving
from graphparity.base.sizes import require_shallow
from graphparity.environment import redacted, without_secrets
from graphparity.errors import CouldNotRun, UsageError, unknown

MAX_SPEC_LENGTH = 20_000
_FORM = """write it like 'name("pkg:fn", key=4)+other', with both kinds of quotes in a shell"""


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
    text_only: bool = False  # it is known to take no images
    budget: int = 0  # tokens in an engine's step, where its options or its defaults say so
    period: int = 0  # its code or settings do something once in so many steps

    @staticmethod
    def merged(each: Sequence["Traits"]) -> "Traits":
        """The union of these traits, so that one workload exercises every mode."""
        return Traits(
            buckets=tuple(sorted({size for traits in each for size in traits.buckets})),
            draft_length=max((traits.draft_length for traits in each), default=0),
            costly_shapes=any(traits.costly_shapes for traits in each),
            whole_requests=any(traits.whole_requests for traits in each),
            serving=next((traits.serving for traits in each if traits.serving), None),
            text_only=any(traits.text_only for traits in each),
            budget=max((traits.budget for traits in each), default=0),
            period=max((traits.period for traits in each), default=0),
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
    joins: ClassVar[bool] = False  # an engine that takes in-process parts too
    takes_images: ClassVar[bool] = True
    hunted: ClassVar[tuple[str, ...]] = ()  # settings that `hunt` crosses, each as `varied` takes it
    # For `hunt`: the file of a plain script that runs this part, as "package:name.py".
    script: ClassVar[str | None] = None
    _unnamed: ClassVar[str] = ""  # the argument that its canonical string gives without a name
    _always_written: ClassVar[tuple[str, ...]] = ()  # arguments that it gives even at their defaults
    runner: ClassVar[str | None] = None  # "package.module:Class", in place of the in-process runner

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def is_lossy(self) -> bool:
        """Whether its settings change the numbers by design, as a quantized cache does."""
        return bool(getattr(self, "precision", None))

    def script_settings(self) -> dict[str, Any]:
        """What its plain script is to be given."""
        return {
            name: value for name, value in self.arguments().items() if name not in ("env", "waive_evidence")
        }

    def varied(self, setting: str) -> "Part":
        """This part with further arguments, which are written as in a spec."""
        own = (f"{key}={literal(value)}" for key, value in self.arguments().items())
        (part,) = parse_parts(f"{self.name}({', '.join([*own, setting])})")
        return part

    def unproved(self) -> "Part":
        """This part for a run that needs no evidence, where gathering that is costly."""
        return self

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
        written, defaults = dict[str, Any](), defaults_of(self)
        for field in sorted(fields, key=lambda field: bool(field.kw_only)):
            value = getattr(self, field.name)
            if field.metadata.get("variables"):
                value = without_secrets(value)
            if field.metadata.get("rest"):
                written |= dict(sorted(value.items()))
            elif value != defaults.get(field.name, dataclasses.MISSING) or field.name in self._always_written:
                written[field.name] = value
        return written

    def __str__(self) -> str:
        each = self.arguments().items()
        written = ", ".join(f"{key}=" * (key != self._unnamed) + literal(value) for key, value in each)
        return f"{self.name}({written})" if written else self.name


def spell_precision(part: Part) -> None:
    """Give a part's `precision` argument its one spelling, or refuse it."""
    if (given := getattr(part, "precision", None)) is not None:
        object.__setattr__(part, "precision", canonical_precision(given))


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


def parse_parts(spec: str) -> tuple[Part, ...]:
    if not isinstance(spec, str) or not spec.strip():
        raise UsageError(f"a mode must be text such as {registry.DEFAULT_MODE!r}, not {reprlib.repr(spec)}")
    if len(spec) > MAX_SPEC_LENGTH:
        raise UsageError(f"a mode may have at most {MAX_SPEC_LENGTH} characters; this one has {len(spec)}")
    try:
        with warnings.catch_warnings(action="ignore"):
            terms = _terms(ast.parse(spec.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UsageError(f"cannot parse the mode {redacted(spec)[:200]!r}; {_FORM}") from None
    return tuple(part for term in terms if (part := _part(term, spec)))


def part_class(name: str) -> type[Part]:
    known = registry.known_parts()
    if name not in known:
        raise unknown("mode", name, [registry.PLAIN, *known])
    try:
        found = resolve(known[name])
    except CouldNotRun as error:
        raise UsageError(f"the mode {name!r} cannot be loaded: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Part)):
        raise UsageError(f"the mode {name!r} is registered as {known[name]}, which is not a Part subclass")
    if not (hasattr(found, "name") and hasattr(found, "stage")):
        raise UsageError(f"the mode {name!r} is {known[name]}, which must set name = {name!r} and a stage")
    return found


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _terms(node.left) + _terms(node.right)
    return [node]


def _part(term: ast.expr, spec: str) -> Part | None:
    call = term if isinstance(term, ast.Call) else ast.Call(term, [], [])
    if not isinstance(call.func, ast.Name):
        raise UsageError(f"cannot parse the mode {redacted(spec)[:200]!r}; {_FORM}")
    name = call.func.id
    if name == registry.PLAIN:
        if call.args or call.keywords:
            raise UsageError(f"{name} takes no arguments; remove them")
        return None
    kind = part_class(name)
    fields = [field for field in dataclasses.fields(kind) if field.init]
    unnamed = [field for field in fields if not field.kw_only and not field.metadata.get("rest")]
    if len(call.args) > min(1, len(unnamed)):
        raise UsageError(f"{name} got too many unnamed arguments; write them as key=value")
    given = [(field.name, node) for field, node in zip(unnamed, call.args, strict=False)]
    given += [(keyword.arg or "**", keyword.value) for keyword in call.keywords]
    arguments: dict[str, Any] = {}
    for key, node in given:
        if key in arguments:
            raise UsageError(f"{name} got {key!r} twice; keep one")
        arguments[key] = _literal(node, f"{name}.{key}")
    # A part that hands its options on to an engine gathers the keys that are not its own.
    if rest := next((field.name for field in fields if field.metadata.get("rest")), None):
        own = {field.name for field in fields} - {rest}
        gathered = {key: arguments.pop(key) for key in list(arguments) if key not in own}
        arguments[rest] = gathered
    for key in arguments.keys() - {field.name for field in fields}:
        raise unknown(f"{name} argument", key, [field.name for field in fields])
    return from_data(kind, arguments, name)


def _literal(node: ast.expr, where: str) -> Any:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        value = NotImplemented
    require_shallow(value, where)
    if not _is_plain(value):
        raise UsageError(
            f'{where} must be a literal such as 4, True, "text" or [1,2]; '
            "put text in double quotes, and the whole mode in single quotes for the shell"
        )
    return value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return tuple not in map(type, value) and all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, int | float):  # Python refuses to print the largest whole numbers
        return abs(value) <= sys.float_info.max
    if isinstance(value, str):  # half of a character could not be parsed back from a result
        return not any("\ud800" <= character <= "\udfff" for character in value)
    return value is None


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
        if (engines := self.at(Stage.ENGINE)) and len(self.parts) > 1 and not engines[0].joins:
            raise UsageError(f"{engines[0].name} is an engine and stands alone; set its own options instead")
        for part in self.parts:
            part.refuse(self)

    def at(self, stage: Stage) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.stage is stage)

    @property
    def traits(self) -> Traits:
        text_only = not all(part.takes_images for part in self.parts)
        engine = Traits(whole_requests=bool(self.at(Stage.ENGINE)), text_only=text_only)
        return Traits.merged([engine, *(part.traits for part in self.parts)])

    @property
    def precision(self) -> str | None:
        """What one of its parts declares that it computes in."""
        return next(filter(None, (getattr(part, "precision", None) for part in self.parts)), None)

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
    def short_name(self) -> str:
        return "+".join(part.name for part in self.parts) or registry.PLAIN

    def to_data(self) -> str:
        return str(self)

    @staticmethod
    def from_data(data: Any) -> "Mode":
        return parse_mode(data)


def parse_mode(spec: str | Mode) -> Mode:
    return spec if isinstance(spec, Mode) else Mode(parse_parts(spec))
