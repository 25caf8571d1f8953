"""Takes the compiler apart: by torch's own bisector, or by compiling only some layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import torch

from graphparity.base.workload import Workload
from graphparity.mode import Mode, Stage
from graphparity.runner import RunSpec
from graphparity.trace import Guide, Trace
from graphparity.workers.serve import progress
from graphparity_modes.compile.part import Compile
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.machine import private
from graphparity_modes.models.layers import decoder_layers, unwrapped


def bisect_inductor(
    spec: RunSpec, workload: Workload, guide: Guide, fails: Callable[[Trace], bool]
) -> str | None:
    part = next(part for part in spec.mode.parts if isinstance(part, Compile))
    if part.backend != "inductor" or spec.mode.at(Stage.LAUNCH):
        return None
    attempts = count(1)
    with (runner := ModelRunner(spec)):

        def agrees() -> bool:
            progress("attempt", str(next(attempts)))
            torch.compiler.reset()
            return not fails(runner.run(workload, guide))

        # The bisector calls torch.compile's back ends itself, with no options.
        with private.inductor_settings(part.mode, part.options):
            blamed = private.bisect_compiler(agrees)
    if blamed is None:
        return "torch's compiler bisector did not meet the fault"
    backend, subsystem, detail = blamed
    if subsystem is None:
        return f"torch's compiler bisector blames {backend}, and cannot name a pass or lowering"
    return f"torch's compiler bisector blames {backend}'s {subsystem}" + (f": {detail}" if detail else "")


class PartlyCompiledRunner(ModelRunner):
    """Applies the mode's step part to the `compiled` layers, each on its own, and runs the rest eagerly."""

    def __init__(self, compiled: Sequence[str], spec: RunSpec) -> None:
        super().__init__(spec)
        self._compiled = compiled

    def prepare_model(self, workload: Workload) -> None:
        super().prepare_model(workload)
        spec, layers = self.spec, decoder_layers(unwrapped(self.model))
        for part in spec.mode.at(Stage.STEP):
            for name in self._compiled:
                layers[name].forward = part.apply(layers[name].forward, self.site)
        self.spec = replace(spec, mode=Mode(tuple(p for p in spec.mode.parts if p.stage is not Stage.STEP)))
