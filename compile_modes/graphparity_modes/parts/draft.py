from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphparity.errors import UsageError
from graphparity.mode import Mode, literal
from graphparity_modes.parts.speculative import Speculative

if TYPE_CHECKING:
    from graphparity.runner import RunSpec
    from graphparity_modes.loop import PlainLoop
    from graphparity_modes.site import Site


@dataclass(frozen=True)
class Draft(Speculative):
    """Speculative decoding in which a smaller model proposes the tokens."""

    name = "draft"
    example = 'draft(model="tiny:llama,layers=2", k=3, tp=1)'

    model: str
    k: int = 3
    tp: int | None = None  # the ranks that it is sharded over; by default, all of the target's

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model.strip():
            raise UsageError(f"draft names no model; write it like {self.example}")

    def __str__(self) -> str:
        ranks = "" if self.tp is None else f", tp={self.tp}"
        return f"{self.name}(model={literal(self.model)}, k={self.k}{ranks})"

    def ranks(self, mode: Mode) -> int:
        return mode.processes if self.tp is None else self.tp

    def refuse(self, mode: Mode) -> None:
        if not 1 <= self.ranks(mode) <= mode.processes:
            raise UsageError(
                f"the draft model cannot use {self.tp} ranks when the target uses {mode.processes}; "
                "give it from 1 to as many as tp(size=N) has"
            )

    def preflight(self, spec: "RunSpec") -> None:
        from graphparity_modes.models.load import load_skeleton
        from graphparity_modes.speculation.fitness import require_fit_draft

        super().preflight(spec)
        case = spec.case
        target, draft = (load_skeleton(name, case.trust_remote_code) for name in (case.model, self.model))
        if draft:
            require_fit_draft(self, spec, target, draft)

    def apply(self, subject: "PlainLoop", site: "Site") -> "PlainLoop":
        from graphparity_modes.speculation.draft import DraftProposer
        from graphparity_modes.speculation.loop import SpeculativeLoop

        return SpeculativeLoop(subject, self, DraftProposer(self, site), site)
