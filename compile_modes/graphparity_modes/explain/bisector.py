"""Asks torch's own compiler bisector which of Inductor's passes or lowerings is at fault."""

from collections.abc import Callable
from itertools import count

import torch

from graphparity.base.part import Stage
from graphparity.base.runner import RunSpec
from graphparity.base.trace import Guide, Trace
from graphparity.base.workload import Workload
from graphparity.workers.serve import progress
from graphparity_modes.compile.part import Compile
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.machine import private


def bisect_inductor(
    spec: RunSpec, workload: Workload, guide: Guide, fails: Callable[[Trace], bool]
) -> str | None:
    part = next(part for part in spec.mode.parts if isinstance(part, Compile))
    if part.backend != "inductor" or spec.mode.at(Stage.LAUNCH):
        return None
    attempts = count(1)
    with (runner := ModelRunner(spec)):

        def agrees() -> bool:
            progress(f"attempt {next(attempts)}")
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
