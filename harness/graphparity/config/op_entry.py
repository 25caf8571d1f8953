"""One `[[op]]` table of the config. Its functions are imported and run in a worker, which may crash."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from graphparity.base.case import Case
from graphparity.base.check import Check, Verdict
from graphparity.base.dotted import is_reference, resolve
from graphparity.base.environment import Variables, without_secrets
from graphparity.base.errors import CouldNotRun
from graphparity.base.schema import fields_to_data
from graphparity.config.document import Setting
from graphparity.config.known_failure import KnownFailure
from graphparity.config.matrix import environment
from graphparity.ops.case import OpCase, OpOptions, function_mode, read_options
from graphparity.workers.worker import Worker

T = TypeVar("T")

_NAMED = ("reference", "candidate", "inputs")
_OPTIONS = tuple(field.name for field in fields(OpOptions))
_KEYS = (*_NAMED, "kwargs", *_OPTIONS, "env", "timeout", "golden", "known_failure")
_SAVED = ".safetensors"


@dataclass(frozen=True)
class OpEntry:
    name: str
    reference: str
    candidate: str  # a function, or a mode
    inputs: str  # a tuple or a strategy, a function that returns one, or a file of saved inputs
    kwargs: dict[str, Any]
    options: OpOptions
    env: Variables
    timeout: float
    golden: bool
    known: KnownFailure | None

    @property
    def group(self) -> str:
        return self.name

    def on_device(self, device: str) -> "OpEntry":
        return replace(self, options=replace(self.options, device=device))

    def call(self, function: Callable[[OpCase], T]) -> T | Check:
        """Call `function` on this op's case in a fresh worker. If that fails, return an unverified check."""
        # A forked worker cannot see a GPU, and with no device named, a Triton kernel runs on one if it can.
        device = self.options.device or "any"
        try:
            with Worker(self.name, timeout=self.timeout, device=device, env=self.env) as worker:
                return worker.call(_call_with_case, self, function)
        except CouldNotRun as failure:
            return self.blank().not_run(failure)

    def blank(self) -> Check:
        mode = self.candidate.rpartition(":")[2] if is_reference(self.candidate) else self.candidate
        return Check(self.name, mode, "", Verdict.UNVERIFIED)

    def to_data(self) -> dict[str, Any]:
        return fields_to_data(self) | {"env": without_secrets(self.env)}


def _call_with_case(entry: OpEntry, function: Callable[[OpCase], T]) -> T:
    candidate = resolve(entry.candidate) if is_reference(entry.candidate) else entry.candidate
    inputs = entry.inputs if entry.inputs.endswith(_SAVED) else resolve(entry.inputs)
    inputs = inputs() if callable(inputs) else inputs
    case = OpCase.build(resolve(entry.reference), candidate, inputs, entry.kwargs, **asdict(entry.options))
    return function(case)


def read_op(setting: Setting) -> OpEntry:
    table = setting.table(_KEYS)
    if missing := [key for key in _NAMED if key not in table]:
        raise setting.error(f'this op has no {missing[0]}; add one, such as {missing[0]} = "package:name"')
    reference, candidate, inputs = (table[key].read(str) for key in _NAMED)
    for key, is_good in (
        ("reference", is_reference(reference)),
        ("inputs", is_reference(inputs) or inputs.endswith(_SAVED)),
    ):
        if not is_good:
            raise table[key].error(f"{key} is written as package.module:name, not {table[key].value!r}")
    if not is_reference(candidate):
        with table["candidate"].blamed():
            candidate = str(function_mode(candidate))
    options = {key: table[key].value for key in _OPTIONS if key in table}
    for key, value in options.items():
        with table[key].blamed():
            read_options({key: value})
    timeout = table["timeout"].read(float) if "timeout" in table else Case.timeout
    if not 0 < timeout < float("inf"):
        raise table["timeout"].error(f"timeout must be a number of seconds above 0, not {timeout}")
    name = options["name"] = options.get("name", "").strip() or reference.partition(":")[2]
    return OpEntry(
        name,
        reference,
        candidate,
        inputs,
        table["kwargs"].read(dict[str, Any]) if "kwargs" in table else {},
        read_options(options),
        environment(table.get("env")),
        timeout,
        table["golden"].read(bool) if "golden" in table else False,
        table["known_failure"].read(KnownFailure) if "known_failure" in table else None,
    )
