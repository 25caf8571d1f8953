"""The hunt's loop: screen a cell, name the causes of a wrong one, and confirm and report each new cause."""

import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from graphparity.base.registry import TINY_PREFIX
from graphparity.base.words import News, Progress
from graphparity.case import Case
from graphparity.errors import UsageError
from graphparity.flow.memo import Memo
from graphparity.hunt.cells import Cell, Chooser, simpler
from graphparity.hunt.record import Catch, Cause, Record
from graphparity.hunt.report import write_report
from graphparity.hunt.screen import ALONE, BATCHED, PADDED, CellOutcome, Screened, screen
from graphparity.workers.concurrency import side_by_side

PLAINEST_MODEL = "tiny:llama"  # a fault that it shows too is not the fault of one architecture
ANY_MODEL = "any model"
_CELLS_A_VISIT = 7
_BLIND_ONE_IN = 60  # a screen's workload is short, so some cells get the default one
_SPECULATIVE_STEPS = 8  # a quarter of the usual, since an engine may run each request alone
_MOST_TRIES = 2  # models on which one cause is followed up, until a plain script shows it
_COMPARED = (CellOutcome.AGREED, CellOutcome.UNPROVED, CellOutcome.WRONG)
_WRONG = (CellOutcome.WRONG, CellOutcome.WRONG_REFERENCE)


@dataclass
class Hunt:
    base: Case
    chooser: Chooser
    record: Record
    known: Collection[str]
    seconds: float
    progress: Progress
    announce: Callable[[Catch], None]
    _memo: Memo = field(default_factory=Memo)
    _tried: dict[Cause, list[str]] = field(default_factory=dict)
    _busy: set[Cause] = field(default_factory=set)

    def run(self, jobs: int) -> None:
        self._started = time.monotonic()
        for cell, sighting in self.record.sightings.items():
            self.chooser.saw(cell, sighting.outcome in _COMPARED)
        for cause, cells in self.record.members.items():  # a kill may have come before its report
            if cause not in self.record.catches and cells:
                self._follow(cause, cells[0])
        side_by_side([self._work] * jobs, jobs)

    @property
    def _share(self) -> float:
        return (time.monotonic() - self._started) / self.seconds

    def _work(self) -> None:
        while self._share < 1:
            with self.record.lock:
                if (model := self.chooser.next_model()) is None:
                    return
            for _ in range(_CELLS_A_VISIT):
                with self.record.lock:
                    if self._share >= 1 or (cell := self.chooser.next_cell(model)) is None:
                        break
                    self.chooser.saw(cell, compared=True)  # so that no other job takes it
                self._try(cell, full=len(self.record.sightings) % _BLIND_ONE_IN == _BLIND_ONE_IN - 1)

    def _screened(self, cell: Cell, full: bool = False) -> Screened:
        screened = self._memo.once([repr(cell), full], lambda: self._screen(cell, full))
        with self.record.lock:
            before = self.record.sightings.get(cell)
            if not before or (screened.sighting.outcome in _WRONG and screened.sighting != before):
                self.chooser.saw(cell, screened.sighting.outcome in _COMPARED)
                self.record.add(cell, sighting=screened.sighting)
        return screened

    def _screen(self, cell: Cell, full: bool) -> Screened:
        screened = screen(cell.case(self.base), self._memo, full)
        return screened if screened.sighting.outcome in _WRONG else Screened(screened.sighting)

    def _try(self, cell: Cell, full: bool) -> None:
        counts = f"{len(self.record.sightings)} cells, {len(self.record.catches)} causes"
        self.progress(News("hunting:", counts, min(1.0, self._share), side="the hunt"))
        sighting = self._screened(cell, full).sighting
        for trigger in sighting.triggers if sighting.outcome in _WRONG else ():

            def shows(other: Cell, trigger: str = trigger) -> bool:
                try:
                    seen = self._screened(other, full).sighting
                except UsageError:  # one setting needs the other
                    return False
                return seen.outcome is sighting.outcome and trigger in seen.triggers

            least = next(filter(shows, simpler(cell)), cell)
            is_own = sighting.outcome is CellOutcome.WRONG
            is_general = (
                is_own and cell.model.startswith(TINY_PREFIX) and shows(replace(least, model=PLAINEST_MODEL))
            )
            names = tuple(re.sub(r"^\w+: |=.*", "", each) for each in least.settings)
            cause = Cause(
                cell.mode if is_own else "the reference",
                names,
                trigger,
                ANY_MODEL if is_general else sighting.family,
            )
            # What one request alone shows in this family, a batch shows too.
            simplest = replace(cause, trigger=ALONE)
            if trigger in (BATCHED, PADDED) and simplest in self.record.catches:
                self.record.add(least, cause=simplest)
                continue
            self.record.add(least, cause=cause)
            self._follow(cause, replace(least, model=PLAINEST_MODEL) if is_general else least, full)

    def _follow(self, cause: Cause, cell: Cell, full: bool = False) -> None:
        with self.record.lock:
            tried, caught = self._tried.setdefault(cause, []), self.record.catches.get(cause)
            is_settled = caught and (caught.script or caught.is_known)
            if is_settled or cause in self._busy or cell.model in tried or len(tried) >= _MOST_TRIES:
                return
            tried.append(cell.model)
            self._busy.add(cause)
        catch = (
            Catch(cause, cell, is_known=True)
            if cause.name in self.known
            else self._confirmed(cause, cell, full)
        )
        if catch and (catch.script or not caught):
            self.record.add(cell, catch=catch)
            self.announce(catch)
            self.chooser.reward(cell, is_general=cause.models == ANY_MODEL)
        self._busy.remove(cause)

    def _confirmed(self, cause: Cause, cell: Cell, full: bool) -> Catch | None:
        self.progress(News(f"confirming {cause}", side="the hunt"))
        case, first = cell.case(self.base), self._screened(cell, full)
        again = replace(case, seed=case.seed + 1, effort="default" if full else "quick")
        if case.modes[0].traits.draft_length and not (full or case.steps):
            again = replace(again, steps=_SPECULATIVE_STEPS)
        confirmed = screen(again, Memo(), full=True)
        if (
            confirmed.sighting.outcome is not first.sighting.outcome
            or cause.trigger not in first.sighting.triggers
        ):
            return None
        return write_report(self.record.folder / cause.name, Catch(cause, cell), case, first, confirmed)
