"""The twin: a half-precision check repeated in float32, where a logic fault stands far above noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from graphparity.base.judgement import Code, Doubt, Judgement, doubting
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.words import Progress, within
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.judges.casts import half_casts
from graphparity.results.check import Check, OpenCheck, Verdict
from graphparity.runner import Facts

TWIN = f"the {FULL_PRECISION} twin"
_UNDER_CASTS = "small errors in the cache, the batching and the modules that cast to half precision"
# The twin's weights, and as much again for its cache, its activations and its oracle's layer.
_TWIN_BYTES_PER_WEIGHT = 8


def wants_twin(case: Case) -> bool:
    """Under `exact` no noise hides anything."""
    return case.dtype != FULL_PRECISION and not case.exact


def fits_twin(facts: Facts) -> bool:
    return facts.free_memory is None or facts.free_memory >= _TWIN_BYTES_PER_WEIGHT * facts.weight_count


def with_twin(
    check: OpenCheck, facts: Facts, run: Callable[[Case, Progress], OpenCheck], progress: Progress
) -> list[OpenCheck]:
    """The half-precision check and its twin. A twin that cannot run is a gap in coverage."""
    case, code = cast(Case, check.case), Code.UNSEEN
    if not case.twin:
        obstacle = "it was turned off"
    elif declared := next(filter(None, (mode.precision for mode in (*case.modes, case.reference))), None):
        obstacle = f"it always computes in {declared}"
    elif any(engine and not engine.follows_dtype for engine in map(engine_of, (*case.modes, case.reference))):
        obstacle = "the engine's own options set its dtype"
    elif not fits_twin(facts):
        obstacle = f"it would not fit in the {(facts.free_memory or 0) / 2**30:.1f} GiB that are free"
        code = Code.NO_ROOM_FOR_TWIN
    else:
        twin = run(replace(case, dtype=FULL_PRECISION), within(TWIN, progress))
        closed = twin.close()
        casts = half_casts(closed.evidence)
        # Only a greedy check against a reference can hold such a twin to the precision that it casts to.
        if casts and closed.findings and (case.sampling or check.relation):
            obstacle = "the candidate always computes in half precision"
        elif closed.verdict is Verdict.UNVERIFIED:
            obstacle = f"it could not run: {closed.reasons[0]}"
        else:
            said = Judgement(
                notes=_twin_note(check, closed), settles=(Code.WIDENED,) * (not casts), reached=(TWIN,)
            )
            twin += Judgement(
                settles=(Code.HALF_KERNELS,), unseen=doubting(Code.UNSEEN, _UNDER_CASTS) * bool(casts)
            )
            return [check.headed_by(said), replace(twin, twin_of=case.dtype)]
    return [check.headed_by(without_twin(obstacle, "" if case.twin else "; drop --no-twin", code))]


def without_twin(obstacle: str, fix: str = "", code: Code = Code.UNSEEN) -> Judgement:
    spot = Doubt(code, f"small faults in logic, which need {TWIN} ({obstacle}{fix})")
    return Judgement(unseen=(spot,), missed=(f"{TWIN} ({obstacle})",))


def _twin_note(check: OpenCheck, twin: Check) -> tuple[str, ...]:
    if check.findings and twin.findings:
        return (f"both this run and {TWIN} found a fault",)
    if twin.findings:
        return (f"only {TWIN} found a fault: here it hides in {check.dtype}'s noise",)
    return (f"only this run found a fault; {TWIN} passes",) if check.findings else ()
