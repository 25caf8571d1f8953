"""An op's golden file: its inputs, and all that its reference did with them. docs/ops.md describes it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import Finding
from graphparity.base.schema import from_data, to_data
from graphparity.base.words import Progress
from graphparity.errors import UsageError
from graphparity.flow.memo import Memo
from graphparity.golden.target import GoldenTarget
from graphparity.ops.api import OpCase
from graphparity.ops.compare import Expectation, Truth
from graphparity.ops.outcome import Array, Outcome, Value
from graphparity.ops.tolerance import FixedTolerance, Format
from graphparity.results.check import OpenCheck
from graphparity.store import migrate
from graphparity.store.envelope import (
    DATA_CHECKSUM,
    GOLDEN_KIND,
    Damaged,
    Unreadable,
    data_checksum_of,
    read_golden_fields,
    require_unaltered,
    write_fields,
)
from graphparity.store.migrate import Vintage

MAX_ELEMENTS = 100_000

_ARRAYS = ("bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))

Numbers = tuple[int | float, ...]  # flat; a boolean is 0 or 1

T = TypeVar("T")

_OP_SCHEMA, _DEPTH = 1, 3


@dataclass(frozen=True)
class StoredValue:
    kind: str
    is_input: bool = False
    shape: tuple[int, ...] = ()
    text: str = ""
    array: str | None = None  # the numpy dtype that holds `data`
    format: Format | None = None
    data: Numbers = ()
    exact: Numbers | None = None
    reach: Numbers | None = None
    unwritten: tuple[int, ...] = ()

    def shaped(self, numbers: Any, dtype: Any) -> Array:
        if self.array not in _ARRAYS or min(self.shape, default=0) < 0:  # a dtype's name can claim any size
            raise ValueError("a value's dtype or shape is none that an array can have")
        parts = (2,) if self.kind.startswith("complex") else ()
        try:
            with np.errstate(over="raise"):
                return np.array(numbers, dtype).reshape((*self.shape, *parts))
        except FloatingPointError:
            raise ValueError(f"a value is too large for {self.array}") from None


@dataclass(frozen=True)
class OpGolden:
    op: str
    signature: str  # the arguments, less the tensors' values
    provenance: dict[str, Any]
    call: Any  # the arguments, as in a file of saved inputs
    storages: dict[str, str]  # their bytes, in base64
    coarsest: float
    values: dict[str, StoredValue]
    aliases: tuple[tuple[str, ...], ...] = ()
    vintage: Vintage = field(default_factory=Vintage)  # found on reading, and not stored

    def expectation(self, fixed: FixedTolerance | None) -> Expectation:
        """Rebuild the expectation. Inconsistent fields raise ValueError, TypeError or OverflowError."""
        _require_small(self.call)
        values, truth, undefined = {}, Truth(), {}
        for name, stored in self.values.items():
            data = None if stored.array is None else stored.shaped(stored.data, stored.array)
            values[name] = Value(stored.kind, stored.shape, data, stored.text, stored.format, stored.is_input)
            if stored.exact is not None:
                truth.exact[name] = stored.shaped(stored.exact, np.float64 if stored.format else stored.array)
            if stored.exact is not None and stored.reach is not None:
                truth.reach[name] = stored.shaped(stored.reach, np.float64)
            if stored.unwritten:
                undefined[name] = stored.shaped(np.isin(range(len(stored.data)), stored.unwritten), bool)
            if stored.format and not all(0 < x < 1 for x in (stored.format.roundoff, stored.format.tiny)):
                raise ValueError(f"the format of {name} is no float's")
        if not values or not 0 <= self.coarsest < 1:
            raise ValueError("it has no values, or no precision")
        aliases = frozenset((one, other) for one, other in self.aliases)
        return Expectation(Outcome(values, aliases), fixed, lambda: truth, undefined, self.coarsest)


def _require_small(call: Any) -> None:
    """Refuse an oversized stored input: with a stride of 0, a few stored bytes can claim any shape."""
    match call:
        case {"tensor": [_, _, _, list(shape), _]}:
            if not all(type(size) is int for size in shape) or math.prod(shape) > MAX_ELEMENTS:
                raise ValueError(f"an input's shape is over the limit of {MAX_ELEMENTS} elements")
        case dict() | list():
            for item in call.values() if isinstance(call, dict) else call:
                _require_small(item)


def store_values(expectation: Expectation) -> dict[str, StoredValue]:
    values = expectation.outcome.values
    if (count := sum(value.data.size for value in values.values() if value.data is not None)) > MAX_ELEMENTS:
        raise UsageError(
            f"a golden file holds {MAX_ELEMENTS} elements at most, not {count}; use smaller inputs"
        )
    return {name: _store(name, value, expectation) for name, value in values.items()}


def _store(name: str, value: Value, expectation: Expectation) -> StoredValue:
    if value.data is None:
        return StoredValue(value.kind, value.is_input, text=value.text)
    exact, reach = expectation.truth().exact.get(name), expectation.truth().reach.get(name)
    if exact is not None and (value.is_input or not value.format) and np.array_equal(exact, value.data):
        exact = reach = None  # they would say nothing
    unwritten = np.flatnonzero(expectation.undefined.get(name, np.array(False)))
    return StoredValue(
        value.kind,
        value.is_input,
        value.shape,
        array=value.data.dtype.name,
        format=value.format,
        # numpy prints the fewest digits that read back as the same number of its dtype.
        data=tuple(float(str(x)) if value.format else int(x) for x in value.data.flat),
        exact=None if exact is None else tuple(float(x) if value.format else int(x) for x in exact.flat),
        reach=None if reach is None else tuple(float(f"{x:.2g}") for x in reach.flat),
        unwritten=tuple(unwritten.tolist()),
    )


_record: Callable[[OpCase], OpGolden | OpenCheck] = registry.OP_RECORD
_replay: Callable[[OpGolden, OpCase], tuple[OpenCheck, ...] | OpenCheck] = registry.OP_REPLAY


class OpSource(Protocol):
    """An `OpCase` itself, or a config's entry, which builds its case in a worker."""

    def call(self, function: Callable[[OpCase], T]) -> T | OpenCheck:
        """Call `function` on the op's case. If it cannot run, return a check that says why."""


@dataclass(frozen=True)
class OpTarget(GoldenTarget[OpGolden]):
    op: OpSource
    reference_only: bool = False  # the candidate is a known failure, which its live check watches

    def read(self) -> OpGolden:
        if "op" not in (fields := read_golden_fields(self.path, _OP_SCHEMA)):
            raise Unreadable(f"{self.path} is not an op's golden file; move it away, or rename the op")
        try:
            golden = from_data(OpGolden, fields, "golden", ignore_unknown=True)
            golden.expectation(None)
        except (ValueError, TypeError, OverflowError) as error:
            raise Damaged(f"{self.path} is damaged: {error}") from None
        require_unaltered(self.path, fields)
        return replace(golden, vintage=migrate.op_vintage(fields))

    def write(self, golden: OpGolden) -> None:
        fields = {"kind": GOLDEN_KIND, "schema": _OP_SCHEMA, **to_data(golden)}
        del fields["vintage"]
        for name, value in fields["values"].items():
            fields["values"][name] = {key: item for key, item in value.items() if item not in (None, "", [])}
        write_fields(self.path, fields | {DATA_CHECKSUM: data_checksum_of(fields)}, _DEPTH)

    def record(self, same_inputs: OpGolden | None, progress: Progress) -> OpGolden | OpenCheck:
        return self.op.call(_record)

    def replay(self, golden: OpGolden, progress: Progress, memo: Memo) -> Iterator[OpenCheck]:
        answer = self.op.call(partial(_replay, golden))
        yield from (answer,) if isinstance(answer, OpenCheck) else answer[: 1 if self.reference_only else 2]

    def changes(self, old: OpGolden | None, new: OpGolden, drift: Sequence[Finding]) -> list[str]:
        return [f"{finding.place}: {finding.message}" for finding in drift] or [new.signature]

    def blank(self) -> OpenCheck:
        return OpenCheck(self.name, "reference", "")
