"""Check or update an op's golden file, which catches its reference and its candidate drifting together."""

from dataclasses import replace
from pathlib import Path

from graphparity.errors import UsageError
from graphparity.golden.file import Damaged, Unreadable, read_fields, write_fields
from graphparity.golden.target import OUTCOMES, OpTarget, Outcome, Report
from graphparity.ops.stored import OpGolden
from graphparity.registry import OP_RECORD, OP_REPLAY
from graphparity.result import Check, Verdict
from graphparity.schema import from_data, to_data

_DEPTHS = {"provenance": 1, "storages": 1, "values": 2}


def check_op_golden(target: OpTarget) -> Report:
    update = f"`{target.update_command}`"
    if not target.path.exists():
        return _not_compared(target, Outcome.MISSING, f"there is no golden file; write it with {update}")
    try:
        checks = _replay(target, _read(target.path))
    except Damaged as error:
        return _not_compared(target, Outcome.INVALID, f"{error}; restore it, or run {update}")
    except UsageError as error:
        return _not_compared(target, Outcome.INVALID, str(error))
    if isinstance(checks, str):
        return _not_compared(target, Outcome.STALE, checks, f"if that is meant, run {update}")
    drifted = (f"the reference itself has moved; if that is meant, run {update}",)
    outcome = OUTCOMES[Verdict.worst(check.verdict for check in checks)]
    return Report(target, outcome, checks, drifted if checks[0].findings else ())


def update_op_golden(target: OpTarget, *, force: bool = False, dry_run: bool = False) -> Report:
    try:
        old = _replay(target, _read(target.path)) if target.path.exists() else ()
    except Damaged as error:
        old = str(error)
    except UsageError as error:
        return _not_compared(target, Outcome.INVALID, str(error))
    if old and not isinstance(old, str) and all(check.ok for check in old):
        return Report(target, Outcome.UNCHANGED, old)
    try:
        return _rewrite(target, [old] if isinstance(old, str) else _changes(old), force, dry_run)
    except UsageError as error:
        return _not_compared(target, Outcome.INVALID, str(error))


def _changes(old: tuple[Check, ...]) -> list[str]:
    return [f"{finding.place}: {finding.message}" for check in old[:1] for finding in check.findings]


def _rewrite(target: OpTarget, changes: list[str], force: bool, dry_run: bool) -> Report:
    if isinstance(new := target.ask(OP_RECORD), Check):
        return Report(target, Outcome.UNVERIFIED, (new,))
    if isinstance(checks := _replay(target, new), str):
        raise UsageError(f"the inputs change from one call to the next: {checks}")
    if not all(check.ok for check in checks):
        if not force:
            refusal = "nothing was written, because a side did not pass; mend that, or force the update"
            return Report(target, Outcome.REFUSED, checks, (refusal,))
        changes.append("forced, in spite of this:")
    outcome = Outcome.UPDATED if target.path.exists() else Outcome.CREATED
    if not dry_run:
        fields = to_data(new)
        for name, value in fields["values"].items():
            fields["values"][name] = {key: item for key, item in value.items() if item not in (None, "", [])}
        write_fields(target.path, fields, _DEPTHS)
    return Report(target, outcome, checks, tuple(changes or [new.signature]))


def _replay(target: OpTarget, golden: OpGolden) -> tuple[Check, ...] | str:
    answer: tuple[Check, ...] | Check | str = target.ask(OP_REPLAY, golden)
    if isinstance(answer, str):
        return answer
    checks = (answer,) if isinstance(answer, Check) else answer[: 1 if target.reference_only else 2]
    return tuple(replace(check, rerun=target.check_command) for check in checks)


def _read(path: Path) -> OpGolden:
    if "op" not in (fields := read_fields(path)):
        raise Unreadable(f"{path} is not an op's golden file; move it away, or rename the op")
    try:
        golden = from_data(OpGolden, fields, "golden", ignore_unknown=True)
        golden.expectation(None)
    except (ValueError, TypeError, OverflowError) as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    return golden


def _not_compared(target: OpTarget, outcome: Outcome, *reasons: str) -> Report:
    return Report(
        target, outcome, (Check(target.name, "reference", "", Verdict.UNVERIFIED, reasons=reasons),)
    )
