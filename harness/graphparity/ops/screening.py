"""Decides, with no oracle, which derived inputs count and which of their differences are worth a look."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphparity.base.judgement import Finding
from graphparity.ops.outcome import Mask, Outcome
from graphparity.stats import constants

Sides = tuple[Outcome, Outcome]  # the reference's and the candidate's


def keeps_form(derived: Outcome, own: Outcome, resized: tuple[int, int] | None) -> bool:
    """Whether the reference's results keep their form, and are as finite as on the user's input."""
    for name, value in own.values.items():
        if value.is_input or value.data is None:
            continue
        other = derived.values.get(name)
        if other is None or other.data is None or other.data.ndim != value.data.ndim:
            return False
        if resized and resized[1] == 1 and resized[0] in other.shape:  # it was broadcast
            return False
        tests: tuple[Callable[[Any], Any], ...] = (np.isnan, np.isinf) if value.format else ()
        if any(test(other.data).any() and not test(value.data).any() for test in tests):
            return False
    return True


def is_usual(finding: Finding, derived: Sides, own: Sides) -> bool:
    """Whether a large result is about as far off as on the user's input, which spares the oracle."""
    name = finding.tensor or ""
    if finding.error is None or np.prod(derived[0].values[name].shape) < constants.LARGE_RESULT:
        return False
    return _relative_gap(derived, name) <= constants.USUAL_GAP * _relative_gap(own, name)


def is_gross(finding: Finding, sides: Sides) -> bool:
    return finding.error is None or _relative_gap(sides, finding.tensor or "") > constants.GROSS_GAP


def _relative_gap(sides: Sides, name: str) -> float:
    ours, theirs = (side.values[name].data for side in sides)
    assert ours is not None and theirs is not None
    finite = np.isfinite(ours) & np.isfinite(theirs)
    largest = np.abs(ours[finite]).max(initial=np.finfo(np.float32).tiny)
    return float(np.abs(ours[finite] - theirs[finite]).max(initial=0) / largest)


def gross_cells(sides: Sides, findings: Iterable[Finding]) -> dict[str, Mask]:
    """Where the sides are nearly as far apart as in each finding."""
    masks: dict[str, Mask] = {}
    for finding in findings:
        name = finding.tensor or ""
        ours, theirs = (side.values.get(name) for side in sides)
        if not (ours and theirs) or ours.data is None or theirs.data is None or ours.shape != theirs.shape:
            continue
        least = finding.error * constants.GROSS_SHARE if finding.error else np.inf if ours.format else 0
        with np.errstate(all="ignore"):
            is_near = np.abs(ours.data.astype(np.float64) - theirs.data) < least
        masks[name] = masks.get(name, False) | (ours.differs_from(theirs) & ~is_near)
    return masks
