"""Checks made before a side runs: that the machine can run it, and that the sides can be compared."""

from collections.abc import Callable
from functools import partial

from graphparity.base import registry
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, Unavailable, UsageError
from graphparity.flow.memo import Memo
from graphparity.mode import Mode
from graphparity.runner import UNKNOWN_VOCABULARY, Facts, RunSpec
from graphparity.stats.noise import fixed_tolerance
from graphparity.workers.worker import worker_for

_preflight: Callable[[RunSpec], None] = registry.PREFLIGHT


def require_runnable(case: Case, mode: Mode, memo: Memo | None = None) -> None:
    """Raise UsageError or Unavailable if a side cannot run. With a `memo`, no side is asked twice."""
    memo = memo or Memo()
    # Plain eager needs nothing that the mode does not.
    is_covered = not (case.reference.parts or engine_of(mode))
    for side in (mode,) if case.sampling or is_covered else (mode, case.reference):
        memo.once(str(side), partial(_ask, RunSpec(case, side)))


def _ask(spec: RunSpec) -> None:
    with worker_for(spec.case, "the preflight", mode=spec.mode) as worker:
        try:
            worker.call(_preflight, spec)
        except Unavailable:
            raise
        except CouldNotRun:
            pass  # the run itself meets the same failure, and says which side it was on


def vocabulary_clash(ours: Facts, theirs: Facts) -> str | None:
    sizes = {ours.vocabulary, theirs.vocabulary} - {UNKNOWN_VOCABULARY}
    if len(sizes) > 1:
        return f"one has {ours.vocabulary} token ids and the other {theirs.vocabulary}"
    if ours.spelling and theirs.spelling and ours.spelling != theirs.spelling:
        return "they spell the same sentence with different token ids"
    return None


def require_one_vocabulary(ours: Facts, theirs: Facts) -> None:
    if clash := vocabulary_clash(ours, theirs):
        raise UsageError(f"the two sides need the same vocabulary, but {clash}; give both the same model")


def require_comparable(spec: RunSpec, reference: Facts, facts: Facts) -> None:
    """Refuse an incomparable candidate. Only a running engine can report its kind and vocabulary."""
    if spec.role == "candidate" and (facts.engine != reference.engine or engine_of(spec.mode)):
        require_one_vocabulary(reference, facts)
        if not fixed_tolerance(spec.case):
            precision_of(spec, reference, facts)


def require_same_prompts(reference: Workload, candidate: Workload) -> None:
    """Refuse sides whose prompts differ, as they may when the sides were run separately.

    A turn's prompt may hold another answer, which is the finding of an earlier request.
    """
    ours, theirs = (
        [(r.inputs, () if r.inputs.conversation else r.prompt) for r in each.requests]
        for each in (reference, candidate)
    )
    if len(ours) != len(theirs):
        raise UsageError(f"the sides have {len(ours)} and {len(theirs)} requests; give both the same prompts")
    for number, (prompt, other) in enumerate(zip(ours, theirs, strict=True)):
        if prompt != other:
            raise UsageError(f"request {number} has another prompt on each side; give both the same prompts")


def precision_of(spec: RunSpec, reference: Facts, facts: Facts) -> str | None:
    """The precision that a candidate declares or shows. None if it rounds as its reference does."""
    case, engine = spec.case, engine_of(spec.mode)
    declared = spec.mode.precision or case.reference.precision
    if facts.engine == reference.engine and (reference.variants or not declared):
        return None
    if reference.variants:
        raise UsageError(
            f"no oracle has the weights of the reference ({reference.engine}), so it can judge only "
            "its own kind; give the checkpoint as MODEL, with --reference eager"
        )
    follows = engine is None or (engine.follows_dtype and not facts.variants)
    if known := declared or facts.computes_in or (follows and case.dtype):
        return known
    raise UsageError(
        f"{facts.engine} does not show what it computes in; "
        f'add precision="bfloat16" or the like to {spec.mode.engine}(...)'
    )
