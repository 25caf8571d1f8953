"""Raises the usage errors that only a worker can see, before any weights load."""

from collections.abc import Sequence

from graphparity import registry
from graphparity.case import Case
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.mode import Mode
from graphparity.pairing import family_of, require_tolerance
from graphparity.runner import RunSpec
from graphparity.workers.worker import worker_for


def preflight(case: Case, mode: Mode) -> Unavailable | None:
    return preflight_all(case, [mode])[0]


def preflight_all(case: Case, modes: Sequence[Mode]) -> list[Unavailable | None]:
    """For each mode, what this machine lacks to check it."""
    for mode in modes:
        require_tolerance(case, family_of(case.reference), family_of(mode))
    lacks = [preflight_side(RunSpec(case, mode)) for mode in modes]
    covered = all(lacks) or case.reference in modes
    reference = None if covered else preflight_side(RunSpec(case, case.reference))
    return [lack or reference for lack in lacks]


def preflight_side(spec: RunSpec) -> Unavailable | None:
    with worker_for(spec, "the preflight") as worker:
        try:
            worker.call(registry.PREFLIGHT, spec)
        except Unavailable as lack:
            return lack
        except CouldNotRun:
            pass  # the run itself meets the same failure, and says which side it was on
    return None
