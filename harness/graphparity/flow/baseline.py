"""A baseline is what a candidate is judged against: the reference's side, and a tolerance."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

from graphparity.base import registry
from graphparity.base.prompt import Chat
from graphparity.base.schema import to_data
from graphparity.base.words import Progress
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.flow.keeping import Keeper
from graphparity.flow.measuring import follow_routes, measure_declared, measure_tolerance
from graphparity.flow.memo import Memo, model_stamps, reference_key
from graphparity.flow.side import Plan
from graphparity.judges.comparison import unfit_reference
from graphparity.judges.pairs import malformed
from graphparity.judges.run import Side
from graphparity.mode import Mode, Traits
from graphparity.runner import Facts
from graphparity.stats.noise import Measured, Tolerance, fixed_tolerance
from graphparity.trace import Trace
from graphparity.workers.worker import worker_for
from graphparity.workloads.build import Encode, build_workload
from graphparity.workloads.shapes import OPENING_BATCHES, aim

T = TypeVar("T")
_apply_template: Callable[[Case, dict[int, Chat]], list[list[int]]] = registry.CHAT_TEMPLATE


class Baseline(Protocol):
    """A reference's run and its tolerance. Either property may raise CouldNotRun."""

    @property
    def reference(self) -> Side: ...

    @property
    def tolerance(self) -> Tolerance: ...

    def following(self, candidate: Trace) -> Tolerance:
        """The tolerance, with an oracle that has followed this candidate's routes if one is at hand."""

    def at(self, precision: str, progress: Progress) -> "Baseline":
        """The same reference, with the limits for a candidate of a coarser precision."""


@dataclass(frozen=True, eq=False)
class StoredBaseline:
    """A baseline read from a golden file or a trace file."""

    reference: Side
    measured: Measured | None  # the noise that was stored with it
    case: Case  # gives the rule's options for this run

    @property
    def tolerance(self) -> Tolerance:
        if fixed := fixed_tolerance(self.case):
            return fixed
        if self.measured is None:
            raise UsageError(
                "the reference's trace holds no measured noise; give --atol, or record it with its noise"
            )
        return replace(self.measured, strict_prefill=self.case.strict_prefill)

    def following(self, candidate: Trace) -> Tolerance:
        return self.tolerance

    def at(self, precision: str, progress: Progress) -> Baseline:
        return replace(self, measured=measure_declared(self.case, self.reference, precision, progress))


class LiveBaseline:
    """A baseline computed on first use. A candidate can run while the noise is measured."""

    def __init__(
        self, case: Case, plan: Plan, progress: Progress, memo: Memo | None = None, plan_key: object = None
    ) -> None:
        """Baselines with one `memo` share their work, so `plan_key` must tell their plans apart.

        Only one with a `plan_key` is kept between runs: the others are for files, or for one look.
        """
        if case.sampling:
            raise UsageError(
                "sampled tokens have no reference; use `graphparity check`, or drop the sampling"
            )
        self._case, self._plan, self._progress = case, plan, progress
        self._memo, self._key = memo or Memo(), [reference_key(case), model_stamps(case.model), plan_key]
        self._keeper = Keeper(replace(case, cache=False) if plan_key is None else case, progress)
        self._locks = {"reference": threading.Lock(), "tolerance": threading.Lock()}
        self._failure: Exception | None = None
        self._precision: str | None = None

    @property
    def reference(self) -> Side:
        return self._once("reference", self._run_reference)

    @property
    def tolerance(self) -> Tolerance:
        return fixed_tolerance(self._case) or self._once("tolerance", self._measure)

    def at(self, precision: str, progress: Progress) -> "LiveBaseline":
        coarser = copy.copy(self)
        coarser._precision, coarser._progress, coarser._failure = precision, progress, None
        return coarser

    def following(self, candidate: Trace) -> Tolerance:
        if isinstance(tolerance := self.tolerance, Measured) and not malformed(candidate):
            return follow_routes(self._case, self.reference, tolerance, candidate, self._progress)
        return tolerance

    def _run_reference(self) -> Side:
        side = self._keeper.reference(self._plan)
        if problem := unfit_reference(side.workload, side.trace):
            raise CouldNotRun(problem)
        return side

    def _measure(self) -> Measured:
        reference = self.reference
        if self._precision:
            return measure_declared(self._case, reference, self._precision, self._progress)
        return self._keeper.tolerance(
            reference, partial(measure_tolerance, self._case, reference, self._progress)
        )

    def _once(self, stage: str, compute: Callable[[], T]) -> T:
        """Compute a stage once. A failure is raised again on every call, so no candidate runs in vain."""
        with self._locks[stage]:
            try:
                if self._failure:
                    raise self._failure
                return self._memo.once([stage, self._key, stage == "tolerance" and self._precision], compute)
            except Exception as failure:
                self._failure = failure
                raise


def live_baselines(case: Case, modes: Sequence[Mode], progress: Progress, memo: Memo) -> list[LiveBaseline]:
    """A baseline for each mode. Modes that get the same workload get the same object."""
    made: dict[object, LiveBaseline] = {}

    def baseline(traits: Traits) -> LiveBaseline:
        # The user's prompts leave a mode only the number of steps and the arrivals to decide.
        steps_and_arrivals = bool(traits.draft_length and not case.steps), bool(traits.serving)
        key = aim(traits) if case.prompts is None else steps_and_arrivals
        return made.setdefault(key, LiveBaseline(case, aimed_at(case, traits), progress, memo, to_data(key)))

    return [baseline(mode.traits) for mode in modes]


def opening_baseline(case: Case, mode: Mode, progress: Progress, memo: Memo) -> LiveBaseline:
    """A baseline of the workload's first batches, in which a gross fault shows."""

    def plan(facts: Facts, encode: Encode) -> tuple[Workload, None]:
        whole = aimed_at(case, mode.traits)(facts, encode)[0]
        return Workload(whole.batches[:OPENING_BATCHES]), None

    return LiveBaseline(case, plan, progress, memo, ["opening", to_data(aim(mode.traits))])


def aimed_at(case: Case, traits: Traits) -> Plan:
    """A plan that runs the user's prompts, or else a workload built for a mode with these traits."""
    return lambda facts, encode: (build_workload(without_chats(case), aim(traits), facts, encode), None)


def exactly(workload: Workload) -> Plan:
    return lambda facts, encode: (workload, None)


def without_chats(case: Case) -> Case:
    """The case with its chats as token ids: as text, a runner would add a second BOS token."""
    prompts = dict(enumerate(case.prompts or (), 1))
    if not (chats := {number: prompt for number, prompt in prompts.items() if isinstance(prompt, Chat)}):
        return case
    with worker_for(case, "the chat template") as worker:
        prompts.update(zip(chats, map(tuple, worker.call(_apply_template, case, chats)), strict=True))
    return replace(case, prompts=tuple(prompts.values()))
