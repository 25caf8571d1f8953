"""Asks torch's own compiler bisector which of Inductor's passes or lowerings is at fault."""

from itertools import count

import torch

from graphparity.baseline import Baseline
from graphparity.mode import Stage
from graphparity.rule.compare import compare
from graphparity.runner import RunSpec
from graphparity.workers.serve import progress
from graphparity_modes import private
from graphparity_modes.parts.compile import Compile
from graphparity_modes.runner import ModelRunner


def bisect_inductor(spec: RunSpec, baseline: Baseline) -> str | None:
    part = next(part for part in spec.mode.parts if isinstance(part, Compile))
    if part.backend != "inductor" or spec.mode.at(Stage.LAUNCH):
        return None
    attempts = count(1)
    with ModelRunner(spec) as runner:

        def agrees() -> bool:
            progress(f"attempt {next(attempts)}")
            torch.compiler.reset()
            trace = runner.run(baseline.workload, baseline.reference.guide())
            return not compare(baseline.workload, baseline.reference, trace, baseline.tolerance).findings

        # The bisector calls torch.compile's back ends itself, with no options.
        with private.inductor_settings(part.mode, part.options):
            blamed = private.bisect_compiler(agrees)
    if blamed is None:
        return "torch's compiler bisector did not meet the fault"
    backend, subsystem, detail = blamed
    if subsystem is None:
        return f"torch's compiler bisector blames {backend}, and cannot name a pass or lowering"
    return f"torch's compiler bisector blames {backend}'s {subsystem}" + (f": {detail}" if detail else "")
