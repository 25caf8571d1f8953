"""All that a judge may look at: the sides as they ran, and the limits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from graphparity.base import __version__, registry
from graphparity.base.judgement import Finding, Judgement
from graphparity.base.sampling import Draws
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun
from graphparity.judges.comparison import Comparison
from graphparity.judges.pairs import Pairs
from graphparity.mode import Mode
from graphparity.runner import Facts
from graphparity.stats.modules import ModuleReport
from graphparity.stats.noise import Measured, Tolerance
from graphparity.trace import Guide, Trace

REUSED = "the reference comes from the cache, and one batch was run again to confirm it (--no-cache runs all)"


@dataclass(frozen=True)
class Fork:
    """A token that would carry an answer on, at a step where the run went another way."""

    step: int
    chosen: int
    tokens: tuple[int, ...]  # the answer's, from its start to this one
    spelt: int  # how many of its characters they spell


@dataclass(frozen=True)
class WrongTurn:
    request: int
    prompt: tuple[int, ...]  # without any tokens of the answer
    answer: str
    forks: tuple[Fork, ...]  # the one that spells most comes first
    finding: Finding | None  # if no fork is taken; None if it wrote the answer, but was fed other tokens


@dataclass(frozen=True)
class Waiver:
    """The user's option to pass without evidence. It removes no doubt that a runner raised."""

    given: bool
    how: str  # how to give it


@dataclass(frozen=True, eq=False)
class Side:
    """One side of a check, after it has run or as read from a file."""

    name: str  # what findings call it
    facts: Facts
    workload: Workload
    trace: Trace
    mode: Mode = field(default_factory=Mode)  # its parts must show in the trace; a file's were weighed before
    fed: Guide | None = None
    prompts: tuple[str, ...] = ()  # the end of each, as text
    waiver: Waiver | None = None  # set where its features must show a fast path that the reference lacks
    wrong_turns: tuple[WrongTurn, ...] = ()  # where a reference left its golden answers
    key: str | None = None  # under which a reference is kept between runs
    reused: bool = False  # it was so kept, once its evidence had been weighed
    kept_noise: Measured | None = None

    def dtype_under(self, case: Case) -> str:
        """An engine's own options may choose another, which only the running engine can say."""
        if (engine := engine_of(self.mode)) is None:
            return case.dtype
        return str(self.facts.provenance.get("dtype", case.dtype * engine.follows_dtype))

    def guide(self) -> Guide:
        """The tokens to force on another side, so that it takes the same steps as this one."""
        guide = self.trace.guide()
        return replace(guide, tokens=self.fed.tokens) if self.fed else guide


@dataclass(frozen=True, eq=False)
class Run:
    """A candidate's run, with what it is held to. Each kind of check fills in what its judges read."""

    case: Case | None  # None if both sides ran elsewhere
    candidate: Side
    reference: Side | None = None
    tolerance: Tolerance | None = None
    comparison: Comparison | None = None
    modules: ModuleReport | CouldNotRun | None = None  # None where none were to be judged
    draws: Draws | None = None  # each drawn token's place in its distribution

    @property
    def pairs(self) -> Pairs | None:
        return self.comparison.pairs if self.comparison else None


Judge = Callable[[Run], Judgement]


def judge(run: Run, judges: Iterable[Judge]) -> Judgement:
    """Each judge's first finding comes ahead of any second one, since a report shows only a few."""
    first, *others = (each(run) for each in judges)
    said = [first, _of_the_sides(run), *others]
    heads, tails = ([x for each in said for x in each.findings[part]] for part in (slice(1), slice(1, None)))
    return replace(sum(said[1:], first), findings=(*heads, *tails))


def _of_the_sides(run: Run) -> Judgement:
    """What the runners themselves reported."""
    reference, candidate = run.reference, run.candidate
    provenance = {"graphparity": __version__, **candidate.facts.provenance}
    oracle = run.tolerance.oracle_provenance if isinstance(run.tolerance, Measured) else {}
    sides = {
        "reference_precision": reference.facts.provenance if reference else {},
        "oracle_precision": oracle,
    }
    provenance |= {name: side["precision"] for name, side in sides.items() if "precision" in side}
    if reference and (attention := reference.facts.provenance.get(registry.ATTENTION)):
        provenance["reference_attention"] = attention
    findings = candidate.trace.findings + (reference.trace.findings if reference else ())
    notes = candidate.trace.notes + (REUSED,) * bool(reference and reference.reused)
    return Judgement(findings, notes=notes, provenance=provenance)
