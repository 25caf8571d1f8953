from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphparity.errors import UsageError
from graphparity.mode import Part, Stage, Traits

if TYPE_CHECKING:
    from graphparity.runner import RunSpec
    from graphparity_modes.site import Site, TensorFunction


@dataclass(frozen=True)
class Compile(Part):
    """torch.compile, for prefill and decode: Inductor, a registered back end, or your own."""

    name = "compile"
    stage = Stage.STEP
    example = 'compile(backend="pkg:fn", dynamic=True, fullgraph=True, mode=..., options={...})'

    backend: str = "inductor"
    dynamic: bool | None = None
    fullgraph: bool = False
    mode: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.mode and self.options:
            raise UsageError("compile takes mode or options, not both, as torch.compile does; keep one")

    @property
    def traits(self) -> Traits:
        return Traits(costly_shapes=self.dynamic is False)

    def preflight(self, spec: "RunSpec") -> None:
        from graphparity_modes.compiled import find_backend
        from graphparity_modes.compiled_replays import asks_for_cuda_graphs, refuse_nesting

        find_backend(self, spec.case.device)
        if spec.case.device.startswith("cuda") and spec.mode.at(Stage.CAPTURE) and asks_for_cuda_graphs(self):
            refuse_nesting(self)

    def apply(self, subject: "TensorFunction", site: "Site") -> "TensorFunction":
        from graphparity_modes.compiled import CompiledFunction

        return CompiledFunction(self, subject, site)
