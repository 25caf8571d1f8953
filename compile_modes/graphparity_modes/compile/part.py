from dataclasses import dataclass

from graphparity.base.part import Stage, Traits
from graphparity.base.runner import RunSpec
from graphparity_modes.compile.settings import CompileSettings
from graphparity_modes.inprocess.site import Site, TensorFunction


@dataclass(frozen=True)
class Compile(CompileSettings):
    """torch.compile, for prefill and decode: Inductor, a registered back end, or your own."""

    name = "compile"
    stage = Stage.STEP
    example = 'compile(backend="pkg:fn", dynamic=True, fullgraph=True, mode=..., options={...})'

    @property
    def traits(self) -> Traits:
        return Traits(costly_shapes=self.dynamic is False)

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.compile.cuda_graphs import asks_for_cuda_graphs, refuse_nesting
        from graphparity_modes.compile.function import find_backend

        find_backend(self, spec.case.device)
        if spec.case.device.startswith("cuda") and spec.mode.at(Stage.CAPTURE) and asks_for_cuda_graphs(self):
            refuse_nesting(self)

    def apply(self, subject: TensorFunction, site: Site) -> TensorFunction:
        from graphparity_modes.compile.function import CompiledFunction

        return CompiledFunction(self, subject, site)
