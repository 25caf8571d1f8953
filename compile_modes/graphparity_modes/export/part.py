from dataclasses import dataclass

from graphparity.errors import Unavailable, UsageError
from graphparity.mode import Mode, Part, Stage, Traits
from graphparity.runner import RunSpec
from graphparity_modes.inprocess.site import Site, TensorFunction


@dataclass(frozen=True)
class Export(Part):
    """torch.export, or AOTInductor: each shape is exported, saved, loaded back and run."""

    name = "export"
    stage = Stage.STEP
    example = "export(aot=True)"

    aot: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(costly_shapes=True)

    def refuse(self, mode: Mode) -> None:
        if mode.processes > 1:
            raise UsageError(
                "export and tp cannot be combined: an artifact cannot hold a live process group; "
                "use tp+compile, or check them as two modes"
            )

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.machine import private

        if self.aot and not private.cpp_compiler_works():
            raise Unavailable(
                "AOTInductor needs a C++ compiler and found none; install g++, or point CXX at one"
            )

    def apply(self, subject: TensorFunction, site: Site) -> TensorFunction:
        from graphparity_modes.export.exported import ExportedFunction

        return ExportedFunction(self, self.aot, subject, site)
