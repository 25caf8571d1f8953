"""The workload of an invariance check, and the mode that each of its runs gets."""

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.engine import engine_of
from graphparity.base.errors import UsageError
from graphparity.base.mode import Mode, parse_mode
from graphparity.base.part import Stage, Traits
from graphparity.base.runner import Facts
from graphparity.base.serving import WHOLE, Serving
from graphparity.base.workload import Batch, Request, Workload
from graphparity.invariance.relations import Relation
from graphparity.workloads.build import DEFAULT_SPECULATIVE_STEPS, Encode, build_workload, filled
from graphparity.workloads.rows import Row, Shape
from graphparity.workloads.shapes import REACH, WIDE_BATCHES, fitted

_AROUND_A_LARGE_BLOCK = (126, 133)  # an engine's blocks may hold 128 tokens
_LONG = 300  # keys enough for an attention kernel to split them


def batched_workload(case: Case, facts: Facts, encode: Encode) -> Workload:
    """It is small, since the baseline runs each request alone."""
    draft, serving = case.reference.traits.draft_length, case.reference.traits.serving or Serving()
    traits = Traits(draft_length=draft)
    if case.prompts is not None:
        return build_workload(case, traits, facts, encode)
    steps = case.steps or (DEFAULT_SPECULATIVE_STEPS if draft else REACH[case.effort].steps)
    lengths: tuple[int, ...] = (
        3,
        serving.block + 1,
        2 * serving.block - 2,
        serving.budget + 1,
        2 * serving.budget + 7,
    )
    lengths += _AROUND_A_LARGE_BLOCK * bool(engine_of(case.reference))
    shapes = [
        Shape(tuple(Row(length, steps, period=5 * bool(draft)) for length in lengths)),
        Shape(tuple(Row(2 + row, steps, arrives=row // 3) for row in range(9))),
    ]
    if case.effort != "quick":
        shapes.append(Shape((Row(3, min(2, steps)),) * WIDE_BATCHES[0]))
        shapes.append(Shape((Row(_LONG, steps), Row(_LONG // 2, steps))))
    return filled(fitted(shapes, case, traits, facts), case, encode)


def baseline_mode(mode: Mode) -> Mode:
    """The mode under a scheduler that cuts and caches nothing, if it can run under one."""
    try:
        return _scheduled(mode, Serving((mode.traits.serving or Serving()).block, WHOLE, prefix_cache=False))
    except UsageError:
        return mode


def related_mode(mode: Mode, relation: Relation, workload: Workload) -> Mode:
    """Raises UsageError if the mode cannot be run in that way."""
    if not (relation.chunked or relation.prefix_cache):
        idle = () if relation.decodes else (Stage.CAPTURE, Stage.LOOP)
        return Mode(tuple(part for part in baseline_mode(mode).parts if part.stage not in idle))
    half = max(1, max(len(request.prompt) for request in workload.requests) // 2)
    own = mode.traits.serving or Serving(min(Serving.block, half))
    # A block and a half puts chunk edges both on and off the blocks.
    budget = max(min(own.budget, 3 * own.block // 2, half), mode.traits.draft_length + 1)
    return _scheduled(
        mode, Serving(own.block, budget if relation.chunked else WHOLE, None, relation.prefix_cache)
    )


def _scheduled(mode: Mode, serving: Serving) -> Mode:
    if engine := engine_of(mode):
        return Mode((engine.scheduled(serving),))
    settings = ", ".join(f"{name}={value}" for name, value in vars(serving).items())
    others = (part for part in mode.parts if part.stage is not Stage.SCHEDULE)
    return Mode((*others, *parse_mode(f"{registry.SCHEDULER}({settings})").parts))


def refusal_of(mode: Mode, relation: Relation) -> str | None:
    """Why this mode can never be run in that way."""
    try:
        related_mode(mode, relation, Workload((Batch((Request((0,) * _LONG, 1),)),)))
    except UsageError as refusal:
        return str(refusal)
    return None
