"""A pass needs proof that the fast path produced the compared numbers, and that the reference's did not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from graphparity.base.mode import Mode
from graphparity.base.trace import Features, Ints, Trace


@dataclass(frozen=True)
class Evidence:
    by_part: dict[str, dict[str, Any]] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Waiver:
    """The user's option to pass without evidence. It removes no doubt that a runner raised."""

    given: bool
    how: str  # how to give it


def weigh_evidence(mode: Mode, trace: Trace, rows: Ints) -> Evidence:
    """Count each part's steps. Doubt one that never ran, or skipped a step without declaring that."""
    paths = Counter(trace.paths[row] for row in rows)
    by_part, doubts = {name: dict(counts) for name, counts in trace.counts.items()}, list(trace.doubts)
    for part in mode.parts:
        label = str(part)
        ran = sum(count for path, count in paths.items() if label in path.ran)
        excused = sum(
            count for path, count in paths.items() if label in path.excused and label not in path.ran
        )
        by_part[part.name] = {"steps": ran, **by_part.get(part.name, {})}
        if ran == 0:
            doubts.append(f"{label} never ran: it produced none of the {len(rows)} compared steps")
        elif (missed := len(rows) - ran - excused) > 0:
            doubts.append(f"{label} fell back to eager for {missed} of the {len(rows)} compared steps")
    return Evidence(by_part, tuple(doubts))


def reference_doubts(mode: Mode, trace: Trace, rows: Ints) -> tuple[str, ...]:
    """Reasons to doubt that the reference ran its own mode and nothing else."""
    strays = {label for row in rows for label in trace.paths[row].ran} - set(map(str, mode.parts))
    doubts = [*weigh_evidence(mode, trace, rows).doubts, *(f"it used {label}" for label in sorted(strays))]
    return tuple(f"in the reference, {doubt}" for doubt in doubts)


def contrast(reference: Features | None, candidate: Features, waiver: Waiver) -> Evidence:
    """What the candidate used and the reference did not. `reference` is None if it is another engine."""
    shown = [
        name if value is True else f"{name} {value}"
        for name, value in candidate.items()
        if value and (reference is None or reference.get(name, value) != value)
    ]
    notes = (f"only the candidate used: {', '.join(shown)}",) if shown else ()
    if waiver.given:
        return Evidence(
            notes=(*notes, "evidence was waived: this verdict does not show that the fast path ran")
        )
    if shown:
        return Evidence(notes=notes)
    backwards = [name for name, value in (reference or {}).items() if value and candidate.get(name) is False]
    fix = f"only the reference used {backwards[0]}, so swap the sides" if backwards else waiver.how
    return Evidence(doubts=(f"there is no evidence that the candidate took a fast path; {fix}",))
