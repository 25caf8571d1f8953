from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphparity.errors import UsageError
from graphparity.mode import Part, Stage, Traits

if TYPE_CHECKING:
    from graphparity.runner import RunSpec

MAX_PROPOSED = 32  # a verifying step must fit in the shortest span of the cache


@dataclass(frozen=True)
class Speculative(Part):
    """What every way of proposing tokens shares."""

    stage = Stage.LOOP

    if TYPE_CHECKING:  # each subclass has it as a field, in its own place and with its own default

        @property
        def k(self) -> int: ...

    def __post_init__(self) -> None:
        if not 1 <= self.k <= MAX_PROPOSED:
            raise UsageError(
                f"{self.name}.k, the tokens proposed at once, must be from 1 to {MAX_PROPOSED}, not {self.k}"
            )

    @property
    def traits(self) -> Traits:
        return Traits(draft_length=self.k)

    def preflight(self, spec: "RunSpec") -> None:
        from graphparity_modes.models.load import load_skeleton
        from graphparity_modes.speculation.fitness import require_roll_back

        if target := load_skeleton(spec.case.model, spec.case.trust_remote_code):
            require_roll_back(spec.case.model, target)
