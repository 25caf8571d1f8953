"""Runs the oracle with each slip in turn, and finds the one that comes nearest to a candidate's numbers."""

import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch

from graphparity.base.workload import Workload
from graphparity.explain.slip import Nearest
from graphparity.runner import RunSpec
from graphparity.stats.limit import rms
from graphparity.trace import Floats, Guide
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.models.layers import require_transformers
from graphparity_modes.oracle.alterations import Edits, widen
from graphparity_modes.oracle.passes import Passes, probing
from graphparity_modes.oracle.slips import Dial, dials, slips

_FIRST_STEP = 1 / 16  # of the factor's logarithm
_LONGEST_STEP, _MOST_STEPS, _MOST_DIGITS = 2, 8, 4


def nearest_slip(spec: RunSpec, workload: Workload, guide: Guide, theirs: Floats, enough: float) -> Nearest:
    """`theirs` are the candidate's values for the guide's probes. Leaving only `enough` ends the search."""
    host = ModelHost(spec)
    torch.compiler.set_stance("force_eager")
    require_transformers(model := host.model, "naming a slip")
    widen(model, torch.float32, host.device)
    passes = Passes(model, host.device, workload, guide, probing(guide, 1))

    def errors(edits: Edits | None = None) -> Floats | None:
        """None if the model has no place for the slip, or does not run with it."""
        with ExitStack() as undo:
            try:
                if edits is not None and not [undo.enter_context(edit) for edit in edits]:
                    return None
                ours = passes.run("trying a slip, ").probe_logprobs
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
                if edits is None:
                    raise
                return None
        assert ours is not None
        return np.nan_to_num(theirs - ours, nan=0, posinf=100, neginf=-100).ravel()

    plain = errors()
    assert plain is not None
    best = Nearest("", rms(plain), rms(plain))

    def is_settled(words: str, left: Floats | None) -> bool:
        nonlocal best
        if left is not None and rms(left) < best.left:
            best = Nearest(words, best.before, rms(left))
        return best.left <= min(enough, best.before / 10)

    if any(is_settled(*_fitted(dial, errors, plain, ())) for dial in dials(model)):
        return best
    longest = max(request.positions for request in workload.requests)
    if not any(is_settled(slip.words, errors(slip.edits())) for slip in slips(model, longest)):
        any(is_settled(*_fitted(dial, errors, plain, dial.usual)) for dial in dials(model))
    return best


def _fitted(
    dial: Dial, errors: Callable[[Edits], Floats | None], plain: Floats, starts: tuple[float, ...]
) -> tuple[str, Floats | None]:
    """Least squares by secants, on the factor's logarithm. It begins at 1, or at the best of `starts`."""
    tried = {0.0: plain}

    def attempt(at: float) -> bool:
        if (found := errors(dial.edits(math.exp(at)))) is not None:
            tried[at] = found
        return found is not None

    def best() -> float:
        return min(tried, key=lambda at: rms(tried[at]))

    if not all(attempt(math.log(factor)) for factor in starts) or (starts and not best()):
        return "", None
    if not attempt(best() + _FIRST_STEP):
        return "", None
    for _ in range(_MOST_STEPS):
        at = best()
        other = min(tried.keys() - {at}, key=lambda other: abs(other - at))
        slope = (tried[other] - tried[at]) / (other - at)
        step = -float(slope @ tried[at]) / max(float(slope @ slope), np.finfo(float).tiny)
        gain = 1 - (rms(tried[at] + step * slope) / max(rms(tried[at]), np.finfo(float).tiny)) ** 2
        if gain < 1 / 20 or not attempt(at + float(np.clip(step, -_LONGEST_STEP, _LONGEST_STEP))):
            break
    at = best()
    for digits in range(1, _MOST_DIGITS + 1):  # a slip is most often a round number
        value = float(f"{dial.value * math.exp(at):.{digits}g}")
        left = errors(dial.edits(value / dial.value)) if rms(tried[at]) < rms(plain) / 2 else None
        if left is not None and rms(left) <= 5 / 4 * rms(tried[at]):
            return f"{dial.words}{value:.10g}", left
    return f"{dial.words}{value:.10g}", tried[at]
