"""What a fault needs: which parts of a mode, which settings of an engine, and which stage of the compiler."""

from collections.abc import Callable, Iterator, Sequence

from graphparity.base import registry
from graphparity.base.words import News
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.checks.greedy import finds_fault
from graphparity.engine import Engine, engine_of
from graphparity.errors import CouldNotRun, UsageError
from graphparity.explain.rerunner import Rerunner
from graphparity.mode import Mode
from graphparity.runner import RunSpec
from graphparity.trace import Guide, Trace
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


def try_compiler_stages(rerunner: Rerunner, workload: Workload, mode: Mode) -> Iterator[str]:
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
        rerunner.require_time()
        yield str(failure)


class SettingSearch:
    def __init__(self, rerunner: Rerunner, workload: Workload, ours: Engine, theirs: Engine) -> None:
        self._rerunner, self._workload, self._candidate = rerunner, workload, theirs
        self._ours, self._theirs = ours.switches(), theirs.switches()
        absent = object()
        names = self._theirs | self._ours
        self.differing = [
            name for name in names if self._ours.get(name, absent) != self._theirs.get(name, absent)
        ]
        self._tried: set[tuple[str, ...]] = {(), tuple(self.differing)}

    @classmethod
    def between(cls, case: Case, rerunner: Rerunner, workload: Workload) -> "SettingSearch | None":
        """None unless both sides are one kind of engine, started here."""
        ours, theirs = engine_of(case.reference), engine_of(rerunner.mode)
        if not (ours and theirs and type(ours) is type(theirs)):
            return None
        if ours.compared_settings() is None or theirs.compared_settings() is None:
            return None
        search = cls(rerunner, workload, ours, theirs)
        return search if search.differing else None

    def narrow(self) -> Iterator[list[str]]:
        """Yield ever fewer settings that fail. Halves come first; at last each is left out in turn."""
        needed, pieces = self.differing, 2
        while len(needed) > 1:
            parts = [
                needed[len(needed) * at // pieces : len(needed) * (at + 1) // pieces] for at in range(pieces)
            ]
            rests = [[name for name in needed if name not in part] for part in parts]
            if smaller := next(filter(self._fails, parts + rests), None):
                needed, pieces = smaller, 2
                yield needed
            elif pieces < len(needed):
                pieces = min(2 * pieces, len(needed))
            else:
                return

    def mode_with(self, names: Sequence[str]) -> Mode:
        """The reference, with these settings as the candidate has them."""
        sides = {name: self._theirs if name in names else self._ours for name in self._ours | self._theirs}
        return Mode(
            (self._candidate.switched({name: own[name] for name, own in sides.items() if name in own}),)
        )

    def in_words(self, name: str) -> str:
        return name if name in self._theirs else f"{name} left out"

    def _fails(self, names: Sequence[str]) -> bool:
        """A set with which the engine does not start counts as not failing."""
        if tuple(names) in self._tried:
            return False
        self._tried.add(tuple(names))
        self._rerunner.progress(News(", ".join(names)))
        try:
            return bool(self._rerunner.attempt(self._workload, self.mode_with(names)).findings)
        except UsageError:
            return False
