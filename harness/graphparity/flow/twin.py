"""The twin: a half-precision check repeated in float32, where a logic fault stands far above noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from graphparity.base.judgement import Code, Doubt, Judgement
from graphparity.base.words import Progress, within
from graphparity.case import FULL_PRECISION, Case
from graphparity.engine import engine_of
from graphparity.results.check import Check, OpenCheck, Verdict
from graphparity.runner import Facts

TWIN = f"the {FULL_PRECISION} twin"
HALF_CAST = "casts_to"  # in a part's evidence, if it was seen to round float32 to that dtype
# The twin's weights, and as much again for its cache, its activations and its oracle's layer.
_TWIN_BYTES_PER_WEIGHT = 8


def wants_twin(case: Case) -> bool:
    """Under `exact` no noise hides anything."""
    return case.dtype != FULL_PRECISION and not case.exact


def with_twin(
    check: OpenCheck, facts: Facts, run: Callable[[Case, Progress], OpenCheck], progress: Progress
) -> list[OpenCheck]:
    """The half-precision check and its twin. A twin that cannot run is a gap in coverage."""
    case, code = cast(Case, check.case), Code.UNSEEN
    if not case.twin:
        obstacle = "it was turned off"
    elif any(engine and not engine.follows_dtype for engine in map(engine_of, (*case.modes, case.reference))):
        obstacle = "the engine's own options set its dtype"
    elif facts.free_memory is not None and facts.free_memory < _TWIN_BYTES_PER_WEIGHT * facts.weight_count:
        obstacle = f"it would not fit in the {facts.free_memory / 2**30:.1f} GiB that are free"
        code = Code.NO_ROOM_FOR_TWIN
    else:
        twin = run(replace(case, dtype=FULL_PRECISION), within(TWIN, progress))
        if (closed := twin.close()).verdict is not Verdict.UNVERIFIED:
            said = Judgement(notes=_twin_note(check, closed), settles=(Code.WIDENED,), reached=(TWIN,))
            twin += Judgement(notes=_cast_advice(closed), settles=(Code.HALF_KERNELS,))
            return [check.headed_by(said), replace(twin, twin_of=case.dtype)]
        obstacle = f"it could not run: {closed.reasons[0]}"
    return [check.headed_by(without_twin(obstacle, "" if case.twin else "; drop --no-twin", code))]


def without_twin(obstacle: str, fix: str = "", code: Code = Code.UNSEEN) -> Judgement:
    spot = Doubt(code, f"small faults in logic, which need {TWIN} ({obstacle}{fix})")
    return Judgement(unseen=(spot,), missed=(f"{TWIN} ({obstacle})",))


def _cast_advice(twin: Check) -> tuple[str, ...]:
    """Advice, and never an excuse: a fault in logic may be as small as the cast's rounding."""
    if twin.numbers_differ and any(HALF_CAST in counts for counts in twin.evidence.values()):
        return ("if it is meant to compute in half precision always, it has no twin; use --no-twin",)
    return ()


def _twin_note(check: OpenCheck, twin: Check) -> tuple[str, ...]:
    if check.findings and twin.findings:
        return (f"both this run and {TWIN} found a fault",)
    if twin.findings:
        cause = (
            "see the cast that it names" if _cast_advice(twin) else f"here it hides in {check.dtype}'s noise"
        )
        return (f"only {TWIN} found a fault: {cause}",)
    return (f"only this run found a fault; {TWIN} passes",) if check.findings else ()
