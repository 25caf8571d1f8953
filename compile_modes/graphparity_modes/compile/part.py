"""Variants of a compiled mode that stop after each compiler stage. Imports no torch."""

from dataclasses import dataclass, replace

from graphparity.mode import Mode, Stage, Traits
from graphparity.runner import RunSpec
from graphparity_modes.compile.settings import CompileSettings
from graphparity_modes.inprocess.site import Site, TensorFunction

_STAGES = {"eager": "Dynamo alone", "aot_eager": "AOTAutograd"}


@dataclass(frozen=True)
class Compile(CompileSettings):
    """torch.compile, for prefill and decode: Inductor, a registered back end, or your own."""

    name = "compile"
    stage = Stage.STEP
    hunted = (
        "dynamic=True",
        "fullgraph=True",
        *(
            f'options={{"{name}": True}}'
            for name in ("freezing", "cpp_wrapper", "max_autotune", "aggressive_fusion")
        ),
    )
    example = 'compile(backend="pkg:fn", dynamic=True, fullgraph=True, mode=..., options={...})'

    @property
    def traits(self) -> Traits:
        return Traits(costly_shapes=self.dynamic is False)

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.compile.evidence import makes_cuda_graphs, refuse_nesting
        from graphparity_modes.compile.function import find_backend

        find_backend(self, spec.case.device)
        if spec.mode.at(Stage.CAPTURE) and makes_cuda_graphs(self, spec.case.device):
            refuse_nesting(self)

    def apply(self, subject: TensorFunction, site: Site) -> TensorFunction:
        from graphparity_modes.compile.function import CompiledFunction

        return CompiledFunction(self, subject, site)


def compiler_stages(mode: Mode) -> list[tuple[str, Mode]]:
    """The mode under Dynamo alone, with AOTAutograd, then whole. Empty if nothing in it compiles."""
    part = next((part for part in mode.parts if isinstance(part, Compile)), None)
    if part is None:
        return []
    others = [other for other in mode.parts if other is not part]
    stages: list[tuple[str, Mode]] = []
    for backend, name in _STAGES.items():
        if backend == part.backend:
            return [*stages, (name, mode)]
        stages.append((name, Mode((*others, replace(part, backend=backend, mode=None, options={})))))
    return [*stages, ("Inductor" if part.backend == "inductor" else f"the back end {part.backend}", mode)]
