"""A scorer as one side of a case."""

from dataclasses import dataclass

from graphparity.base import registry
from graphparity.base.part import Part, Stage

DEFAULT_SCORER = "multi-query"
DEFAULT_REFERENCE = "batch-expansion"


@dataclass(frozen=True)
class ScorerPart(Part):
    """The part that runs a scorer. No spec names it: it needs proposals, not an ordinary workload."""

    name = "scorer"
    stage = Stage.LOOP
    _unnamed = "which"
    runner = registry.SCORER_RUNNER

    which: str
