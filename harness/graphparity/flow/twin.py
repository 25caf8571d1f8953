"""The twin: a half-precision check repeated in float32, where a logic fault stands far above noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from graphparity.base.case import FULL_PRECISION, Case
from graphparity.base.check import Check, Verdict
from graphparity.base.engine import engine_of
from graphparity.base.runner import Facts
from graphparity.flow.blind_spots import HALF_KERNELS
from graphparity.rule.compare import MOSTLY_WIDENED
from graphparity.workers.worker import Progress

TWIN = f"the {FULL_PRECISION} twin"
# A side's note begins with this, if it saw such a cast in float32.
HALF_CAST = "it casts to half precision where the stock model does not"
_NO_ROOM = "it would not fit"
# The twin's weights, and as much again for its cache, its activations and its oracle's layer.
_TWIN_BYTES_PER_WEIGHT = 8


def wants_twin(case: Case) -> bool:
    """Under `exact` no noise hides anything."""
    return case.dtype != FULL_PRECISION and not case.exact


def with_twin(
    check: Check, facts: Facts, run: Callable[[Case, Progress], Check], progress: Progress
) -> list[Check]:
    """The half-precision check and its twin. A twin that cannot run is a gap in coverage."""
    case = cast(Case, check.case)
    if not case.twin:
        obstacle = "it was turned off"
    elif any(engine and not engine.follows_dtype for engine in map(engine_of, (*case.modes, case.reference))):
        obstacle = "the engine's own options set its dtype"
    elif facts.free_memory is not None and facts.free_memory < _TWIN_BYTES_PER_WEIGHT * facts.weight_count:
        obstacle = f"{_NO_ROOM} in the {facts.free_memory / 2**30:.1f} GiB that are free"
    else:
        wide = replace(case, dtype=FULL_PRECISION)
        twin = run(wide, lambda message: progress(f"{TWIN}, {message}"))
        if twin.verdict is not Verdict.UNVERIFIED:
            coverage = replace(check.coverage, reached=(*check.coverage.reached, TWIN))
            note = _twin_note(check, twin)
            unseen = tuple(spot for spot in twin.coverage.unseen if spot != HALF_KERNELS)
            twin = replace(twin, notes=twin.notes + _cast_advice(twin))
            reasons = tuple(reason for reason in check.reasons if reason != MOSTLY_WIDENED)
            check = replace(check, reasons=reasons, verdict=Verdict.of(check.findings, reasons))
            return [
                replace(check, coverage=coverage, notes=note + check.notes),
                replace(twin, twin_of=case.dtype, coverage=replace(twin.coverage, unseen=unseen)),
            ]
        obstacle = f"it could not run: {twin.reasons[0]}"
    fix = "" if case.twin else "; drop --no-twin"
    coverage = replace(
        check.coverage,
        missed=(f"{TWIN} ({obstacle})", *check.coverage.missed),
        unseen=(f"small faults in logic, which need {TWIN} ({obstacle}{fix})", *check.coverage.unseen),
    )
    return [replace(check, coverage=coverage)]


def twin_had_no_room(check: Check) -> bool:
    return any(gap.startswith(f"{TWIN} ({_NO_ROOM}") for gap in check.coverage.missed)


def _cast_advice(twin: Check) -> tuple[str, ...]:
    """Advice, and never an excuse: a fault in logic may be as small as the cast's rounding."""
    if twin.numbers_differ and any(note.startswith(HALF_CAST) for note in twin.notes):
        return ("if it is meant to compute in half precision always, it has no twin; use --no-twin",)
    return ()


def _twin_note(check: Check, twin: Check) -> tuple[str, ...]:
    if check.findings and twin.findings:
        return (f"both this run and {TWIN} found a fault",)
    if twin.findings:
        cause = (
            "see the cast that it names" if _cast_advice(twin) else f"here it hides in {check.dtype}'s noise"
        )
        return (f"only {TWIN} found a fault: {cause}",)
    return (f"only this run found a fault; {TWIN} passes",) if check.findings else ()
