"""Which parts of a mode the fault needs, and which stage of the compiler brings it in."""

from collections.abc import Callable, Iterator

from graphparity.base import registry
from graphparity.base.errors import CouldNotRun, UsageError
from graphparity.base.mode import Mode
from graphparity.base.runner import RunSpec
from graphparity.base.trace import Guide, Trace
from graphparity.base.workload import Workload
from graphparity.explain.rerunner import Rerunner
from graphparity.flow.judge import finds_fault
from graphparity.workers.worker import worker_for

_compiler_stages: Callable[[Mode], list[tuple[str, Mode]]] = registry.COMPILER_STAGES
_bisect_inductor: Callable[[RunSpec, Workload, Guide, Callable[[Trace], bool]], str | None] = (
    registry.COMPILER_BISECTOR
)


def drop_parts(rerunner: Rerunner, workload: Workload) -> Iterator[tuple[Mode, str]]:
    """Try the mode without each part in turn, yielding the mode that is left and what was learnt."""
    mode = rerunner.mode
    for part in reversed(mode.parts):
        try:
            rest = Mode(tuple(other for other in mode.parts if other is not part))
            if not rest.parts or rest == rerunner.case.reference:
                continue
            check = rerunner.attempt(workload, rest)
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


def compiler_stages(rerunner: Rerunner, workload: Workload, mode: Mode) -> Iterator[str]:
    stages = _compiler_stages(mode)
    agreeing: list[str] = []
    for name, simpler in stages:
        if simpler == mode or (check := rerunner.attempt(workload, simpler)).findings:
            yield f"it first appears with {name}" + (
                f"; it is absent with {' and with '.join(agreeing)}" if agreeing else ""
            )
            break
        if not check.tally.steps:
            yield f"it could not run with {name}: {check.reasons[0]}"
            return
        agreeing.append(name)
    if stages and simpler == mode and rerunner.tries == 1:  # one lucky pass would mislead the bisector
        yield from _bisect(rerunner, workload, mode)


def _bisect(rerunner: Rerunner, workload: Workload, mode: Mode) -> Iterator[str]:
    spec, baseline = RunSpec(rerunner.case, mode), rerunner.baseline(workload)
    try:
        guide, fails = baseline.reference.guide(), finds_fault(baseline)
        with worker_for(spec.case, "torch's compiler bisector", rerunner.progress) as worker:
            if blamed := worker.call(_bisect_inductor, spec, workload, guide, fails):
                yield blamed
    except CouldNotRun as failure:
        rerunner.progress("")
        yield str(failure)
