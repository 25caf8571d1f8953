from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphparity.errors import UsageError
from graphparity.mode import Mode, Part, Stage, Traits
from graphparity.runner import RunSpec
from graphparity_modes.inprocess.site import Site

if TYPE_CHECKING:
    from graphparity_modes.inprocess.loop import PlainLoop

MAX_PROPOSED = 32  # a verifying step must fit in the shortest span of the cache


@dataclass(frozen=True)
class Speculative(Part):
    """What every way of proposing tokens shares."""

    stage = Stage.LOOP
    _always_written = ("k", "lookup")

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

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.models.load import load_skeleton
        from graphparity_modes.speculation.loop import require_roll_back

        if target := load_skeleton(spec.case.model, spec.case.trust_remote_code):
            require_roll_back(spec.case.model, target)


@dataclass(frozen=True)
class Ngram(Speculative):
    """Speculative decoding that proposes what followed the same tokens earlier in the request."""

    name = "ngram"
    example = "ngram(k=5, lookup=3)"

    k: int = 5
    lookup: int = 3  # the longest run of tokens to look for
    lookup_min: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.lookup_min <= self.lookup:
            raise UsageError(
                f"ngram needs 1 <= lookup_min <= lookup, and they are {self.lookup_min} and {self.lookup}"
            )

    def apply(self, subject: "PlainLoop", site: Site) -> "PlainLoop":
        from graphparity_modes.speculation.loop import SpeculativeLoop
        from graphparity_modes.speculation.proposers import NgramProposer

        return SpeculativeLoop(subject, self, NgramProposer(self.lookup, self.lookup_min), site)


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

    @property
    def draft_model(self) -> str:
        return self.model

    def ranks(self, mode: Mode) -> int:
        return mode.processes if self.tp is None else self.tp

    def refuse(self, mode: Mode) -> None:
        if not 1 <= self.ranks(mode) <= mode.processes:
            raise UsageError(
                f"the draft model cannot use {self.tp} ranks when the target uses {mode.processes}; "
                "give it from 1 to as many as tp(size=N) has"
            )

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.models.load import load_skeleton
        from graphparity_modes.speculation.loop import require_fit_draft

        super().preflight(spec)
        case = spec.case
        target, draft = (load_skeleton(name, case.trust_remote_code) for name in (case.model, self.model))
        if draft:
            require_fit_draft(self.model, self.ranks(spec.mode), spec, target, draft)

    def apply(self, subject: "PlainLoop", site: Site) -> "PlainLoop":
        from graphparity_modes.speculation.loop import SpeculativeLoop
        from graphparity_modes.speculation.proposers import DraftProposer

        return SpeculativeLoop(subject, self, DraftProposer(self, self.model, self.tp, site), site)
