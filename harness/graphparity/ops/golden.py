"""Records and replays an op's golden file, which catches reference and candidate drifting together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

from graphparity.base import checksum, registry
from graphparity.base.check import Check, Finding, Verdict
from graphparity.base.schema import from_data, to_data
from graphparity.flow.memo import Memo
from graphparity.golden.file import Damaged, Unreadable, read_fields, write_fields
from graphparity.golden.target import Target
from graphparity.ops.case import OpCase
from graphparity.ops.stored import OpGolden
from graphparity.workers.worker import Progress

T = TypeVar("T")

_DEPTHS = {"provenance": 1, "storages": 1, "values": 2}
_record: Callable[[OpCase], OpGolden | Check] = registry.OP_RECORD
_replay: Callable[[OpGolden, OpCase], tuple[Check, ...] | Check] = registry.OP_REPLAY


class Op(Protocol):
    """An `OpCase` itself, or a config's entry, which builds its case in a worker."""

    def call(self, function: Callable[[OpCase], T]) -> T | Check:
        """Call `function` on the op's case. If it cannot run, return a check that says why."""


@dataclass(frozen=True)
class OpTarget(Target[OpGolden]):
    op: Op
    reference_only: bool = False  # the candidate is a known failure, which its live check watches

    def read(self) -> OpGolden:
        if "op" not in (fields := read_fields(self.path)):
            raise Unreadable(f"{self.path} is not an op's golden file; move it away, or rename the op")
        try:
            golden = from_data(OpGolden, fields, "golden", ignore_unknown=True)
            golden.expectation(None)
        except (ValueError, TypeError, OverflowError) as error:
            raise Damaged(f"{self.path} is damaged: {error}") from None
        if (stored := fields.get(checksum.DATA_KEY)) not in (None, checksum.data_checksum_of(fields)):
            raise Damaged(f"{self.path} is damaged: {checksum.ALTERED}")
        return replace(golden, sealed=stored is not None and checksum.KEY in fields)

    def write(self, golden: OpGolden) -> None:
        fields = to_data(golden)
        del fields["sealed"]
        for name, value in fields["values"].items():
            fields["values"][name] = {key: item for key, item in value.items() if item not in (None, "", [])}
        write_fields(self.path, fields | {checksum.DATA_KEY: checksum.data_checksum_of(fields)}, _DEPTHS)

    def record(self, same_inputs: OpGolden | None, progress: Progress) -> OpGolden | Check:
        return self.op.call(_record)

    def replay(self, golden: OpGolden, progress: Progress, memo: Memo) -> Iterator[Check]:
        answer = self.op.call(partial(_replay, golden))
        yield from (answer,) if isinstance(answer, Check) else answer[: 1 if self.reference_only else 2]

    def changes(self, old: OpGolden | None, new: OpGolden, drift: Sequence[Finding]) -> list[str]:
        return [f"{finding.place}: {finding.message}" for finding in drift] or [new.signature]

    def blank(self) -> Check:
        return Check(self.name, "reference", "", Verdict.UNVERIFIED)
