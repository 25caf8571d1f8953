"""What judging the modules found, and its wording."""

from dataclasses import dataclass

from graphparity.base.check import Finding
from graphparity.rule.modules import Clause

MODULE_KIND = "module"


@dataclass(frozen=True)
class Judged:
    """A module's worst figure, and its worst token."""

    module: str
    ratio: float  # its error over the plain module's, in that figure's phase
    clause: Clause
    value: float
    limit: float
    column: int | None
    request: int
    step: int
    position: int

    @property
    def margin(self) -> float:
        return abs(self.value) / self.limit


@dataclass(frozen=True)
class ModuleReport:
    right: tuple[Judged, ...] = ()
    wrong: tuple[Judged, ...] = ()  # the innermost that explain an error, the worst first
    rewritten: tuple[str, ...] = ()  # they differ, but what encloses them does not show it
    unjudged: tuple[str, ...] = ()  # outermost modules of which no part is shared


def finding_of(judged: Judged) -> Finding:
    when = f"decode step {judged.step}" if judged.step else "prefill"
    off = f"{abs(judged.value):.2%} too {'large' if judged.value > 0 else 'small'}"
    detail = {
        "token": f", and {judged.value:.3g} times at this token",
        "step": f", and {judged.value:.3g} times in one step",
        "phase": "",
        "column": f", and {judged.value:.3g} times in column {judged.column}",
        "size": f", and its output is {off}",
        "scale": f", as if its attention scale were {off}",
    }[judged.clause]
    return Finding(
        MODULE_KIND,
        f"on its own input, {judged.module} has {judged.ratio:.3g} times the plain module's error{detail}",
        judged.request,
        judged.step,
        place=f"{judged.module}, worst at request {judged.request}, position {judged.position} ({when})",
        error=abs(judged.value),
        limit=judged.limit,
        module=judged.module,
    )
