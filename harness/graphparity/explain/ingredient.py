"""Which parts of a mode the fault needs, and which stage of the compiler brings it in."""

from collections.abc import Iterator

from graphparity import registry
from graphparity.dotted import resolve
from graphparity.errors import CouldNotRun, UsageError
from graphparity.explain.lab import Lab
from graphparity.mode import Mode
from graphparity.runner import RunSpec
from graphparity.workers.worker import worker_for
from graphparity.workloads.workload import Workload


def drop_parts(lab: Lab, workload: Workload) -> Iterator[tuple[Mode, str]]:
    """After each part is tried: the mode that is left, and what was learnt."""
    mode = lab.mode
    for part in reversed(mode.parts):
        try:
            rest = Mode(tuple(other for other in mode.parts if other is not part))
            if not rest.parts or rest == lab.case.reference:
                continue
            check = lab.attempt(workload, rest)
        except UsageError as refusal:  # another part depends on this one
            yield mode, f"it could not run without {part}: {refusal}"
            continue
        if check.findings:
            mode = rest
            yield mode, f"it still fails without {part}"
        elif check.tally.steps:
            yield mode, f"it goes away without {part}"
        else:
            yield mode, f"it could not run without {part}: {check.reasons[0]}"


def compiler_stages(lab: Lab, workload: Workload, mode: Mode) -> Iterator[str]:
    stages: list[tuple[str, Mode]] = resolve(registry.COMPILER_STAGES)(mode)
    agreeing: list[str] = []
    for name, simpler in stages:
        if simpler == mode or (check := lab.attempt(workload, simpler)).findings:
            yield f"it first appears with {name}" + (
                f"; it is absent with {' and with '.join(agreeing)}" if agreeing else ""
            )
            break
        if not check.tally.steps:
            yield f"it could not run with {name}: {check.reasons[0]}"
            return
        agreeing.append(name)
    if stages and simpler == mode and lab.tries == 1:  # one lucky pass would mislead the bisector
        yield from _bisect(lab, workload, mode)


def _bisect(lab: Lab, workload: Workload, mode: Mode) -> Iterator[str]:
    spec, baseline = RunSpec(lab.case, mode), lab.baseline(workload)
    try:
        with worker_for(spec, "torch's compiler bisector", lab.progress) as worker:
            if blamed := worker.call(registry.COMPILER_BISECTOR, spec, baseline):
                yield blamed
    except CouldNotRun as failure:
        lab.progress("")
        yield str(failure)
