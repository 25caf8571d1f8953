"""A scorer as one side of a case."""

from dataclasses import dataclass

from graphparity import registry
from graphparity.mode import Part, Stage, literal

DEFAULT_SCORER = "multi-query"
DEFAULT_REFERENCE = "batch-expansion"


@dataclass(frozen=True)
class ScorerPart(Part):
    """No spec names it: a scorer is given its proposals, so it cannot run an ordinary workload."""

    name = "scorer"
    stage = Stage.LOOP
    runner = registry.SCORER_RUNNER

    which: str

    def __str__(self) -> str:
        return f"{self.name}({literal(self.which)})"
