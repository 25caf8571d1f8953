"""`check_op` and `assert_op`, with their options."""

import math
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from graphparity.base import registry
from graphparity.base.files import require_writable
from graphparity.base.schema import from_data
from graphparity.errors import UsageError
from graphparity.mode import Mode, Stage, parse_mode
from graphparity.ops.tolerance import STRICT, FixedTolerance
from graphparity.results.check import OpenCheck
from graphparity.results.result import Result

T = TypeVar("T")

MAX_EXAMPLES = 1_000_000
FEWEST_CALLS, MOST_CALLS = 256, 1_000_000  # with fewer, not even a frozen seed is sure to show


@dataclass(frozen=True)
class OpOptions:
    name: str | None = None  # in reports; the reference's own name by default
    # With no device, a side gets each tensor where it already is.
    device: str | None = None
    reference_device: str | None = None
    on_host: tuple[str, ...] = ()  # parameters that stay on the host
    # With none of these three, the tolerance is measured.
    rtol: float | None = None
    atol: float | None = None
    strict: bool = False
    # What is checked besides the values.
    deterministic: bool = True
    capture: bool = True
    opcheck: bool = True
    gpu_compile: bool = True
    gradients: bool | None = None  # by default, if an input requires one and the candidate has a backward
    explore: bool = True  # try inputs that are derived from the given one
    invariant: bool = False  # a row's result must not depend on its batch mates
    # For an op that draws random numbers.
    random: bool = False
    calls: int | None = None  # of each side; by default, more for a smaller output
    # For inputs that are strategies.
    examples: int = 50
    seed: int = 0
    save: str | None = None  # where failing inputs are written

    def __post_init__(self) -> None:
        for name in ("rtol", "atol"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a finite number, 0 or more, not {value}")
        if not 1 <= self.examples <= MAX_EXAMPLES:
            raise UsageError(f"examples must be from 1 to {MAX_EXAMPLES}, not {self.examples}")
        if self.calls is not None and not FEWEST_CALLS <= self.calls <= MOST_CALLS:
            raise UsageError(f"calls must be from {FEWEST_CALLS} to {MOST_CALLS}, not {self.calls}")
        if not 0 <= self.seed < 2**62:
            raise UsageError(f"seed must be 0 or more and below 2**62, not {self.seed}")
        if self.save is not None:
            require_writable(self.save)

    @property
    def fixed(self) -> FixedTolerance | None:
        """The fixed tolerance that is asked for, if one is. The strict preset fills in what is not given."""
        if self.rtol is None and self.atol is None and not self.strict:
            return None
        return FixedTolerance(
            STRICT.rtol if self.rtol is None else self.rtol, STRICT.atol if self.atol is None else self.atol
        )


@dataclass(frozen=True, eq=False)
class OpCase:
    reference: Callable[..., Any]
    candidate: Callable[..., Any] | Mode
    inputs: Any
    kwargs: dict[str, Any]
    replay_inputs: tuple[Any, ...] | None  # the new values for a replay; made from `inputs` by default
    options: OpOptions
    valid: Callable[..., Any] | None = None  # whether a derived input is within the op's contract

    def call(self, function: Callable[["OpCase"], T]) -> T:
        return function(self)

    @staticmethod
    def build(reference: Any, candidate: Any, inputs: Any, kwargs: Any, **options: Any) -> "OpCase":
        if not callable(reference):
            raise UsageError(f"the reference must be a callable, not {reprlib.repr(reference)}")
        if isinstance(candidate, str | Mode):
            candidate = function_mode(candidate)
        elif not callable(candidate):
            raise UsageError(
                f"the candidate must be a callable or a mode such as {registry.DEFAULT_MODE!r}, "
                f"not {reprlib.repr(candidate)}"
            )
        if type(candidate).__module__.startswith("triton."):
            raise UsageError("a Triton kernel needs a grid; pass the function that launches it")
        if not isinstance(kwargs or {}, Mapping) or not all(isinstance(key, str) for key in kwargs or {}):
            raise UsageError(f"kwargs must map parameter names to values, not be {reprlib.repr(kwargs)}")
        replay_inputs = options.pop("replay_inputs", None)
        if not isinstance(replay_inputs, tuple | None):
            raise UsageError("replay_inputs must be a tuple of arguments, like inputs")
        if (valid := options.pop("valid", None)) is not None and not callable(valid):
            raise UsageError(
                "valid must be a function that takes the op's arguments, and returns True or False"
            )
        chosen = read_options(options)
        if chosen.calls and not chosen.random:
            raise UsageError(
                "calls is the size of a random op's sample; pass random=True too, or leave it out"
            )
        return OpCase(reference, candidate, inputs, dict(kwargs or {}), replay_inputs, chosen, valid)


def read_options(options: dict[str, Any]) -> OpOptions:
    given = {key: value for key, value in options.items() if value is not None}
    for key in given.keys() & {"device", "reference_device"}:
        given[key] = str(given[key])
    if isinstance(given.get("save"), os.PathLike):
        given["save"] = os.fspath(given["save"])
    if isinstance(names := given.get("on_host"), str | set | frozenset):
        given["on_host"] = [names] if isinstance(names, str) else list(names)
    return from_data(OpOptions, given, "check_op")


def function_mode(spec: str | Mode) -> Mode:
    mode = parse_mode(spec)
    if not mode.parts:
        raise UsageError(f"{mode} is its own reference, which proves nothing; choose another mode")
    for part in mode.parts:
        if part.stage not in (Stage.STEP, Stage.CAPTURE):
            raise UsageError(f"{part.name} needs a whole model and cannot wrap one op; use check() for it")
    return mode


check_op_case: Callable[[OpCase], OpenCheck] = registry.OP_FLOW


def check_op(
    reference: Callable[..., Any],
    candidate: Callable[..., Any] | str,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Call both sides on copies of the same inputs, and compare all that can be observed.

    Never raises on a mismatch: look at `.ok`. `candidate` is a callable, or a mode spec such as "compile" to
    apply to the reference. `inputs` is a tuple of arguments, or the path of saved ones. Any argument may
    be a Hypothesis strategy, and so may `inputs` as a whole.

    `options` are the fields of `OpOptions`: `device`, `reference_device`, `on_host`, `rtol`, `atol`,
    `strict`, `deterministic`, `capture`, `opcheck`, `gpu_compile`, `gradients`, `explore`, `invariant`,
    `random`, `calls`, `examples`, `seed`, `save` and `name`; and `replay_inputs` and `valid`. A wrong one
    raises UsageError.
    """
    return Result((check_op_case(OpCase.build(reference, candidate, inputs, kwargs, **options)).close(),))


def assert_op(
    reference: Callable[..., Any],
    candidate: Callable[..., Any] | str,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """`check_op`, raising ParityError unless the verdict is `pass`."""
    __tracebackhide__ = True
    return check_op(reference, candidate, inputs, kwargs, **options).assert_ok()
