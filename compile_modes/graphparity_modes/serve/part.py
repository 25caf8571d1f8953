from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphparity.base.serving import Serving
from graphparity.errors import UsageError
from graphparity.mode import Mode, Part, Stage, Traits
from graphparity_modes.inprocess.site import Site

if TYPE_CHECKING:
    from graphparity_modes.inprocess.loop import BatchByBatch

_MOST = {"block": 1024, "budget": 2**20, "blocks": 2**20}


@dataclass(frozen=True)
class Serve(Part):
    """A scheduler: prompts in chunks beside decodes, a paged cache, prefix hits and preemption."""

    name = "serve"
    stage = Stage.SCHEDULE
    hunted = ("block=4", "block=32", "budget=9", "budget=128", "prefix_cache=False")
    example = "serve(block=16, budget=48, blocks=None, prefix_cache=True)"

    block: int = Serving.block
    budget: int = Serving.budget
    blocks: int | None = Serving.blocks
    prefix_cache: bool = Serving.prefix_cache

    def __post_init__(self) -> None:
        for name, most in _MOST.items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise UsageError(f"serve.{name} must be from 1 to {most:,}, not {value}")

    @property
    def settings(self) -> Serving:
        return Serving(self.block, self.budget, self.blocks, self.prefix_cache)

    @property
    def traits(self) -> Traits:
        return Traits(serving=self.settings)

    def refuse(self, mode: Mode) -> None:
        if costly := next((part for part in mode.parts if part.traits.costly_shapes), None):
            raise UsageError(
                f"{costly} compiles each shape anew, and serve makes dozens; check them as two modes"
            )
        if self.budget <= mode.traits.draft_length:
            least = mode.traits.draft_length + 1
            raise UsageError(
                f"one row verifies {least} tokens in a step; give serve a budget of at least that"
            )

    def apply(self, subject: "BatchByBatch", site: Site) -> "BatchByBatch":
        from graphparity_modes.serve.server import ServingLoop

        site.mark_always(self)
        return ServingLoop(subject.facts, self, self.settings, site)
