"""The reference's side of a check: the workload, its trace, and the tolerance. One serves many modes."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from graphparity.answers import check_answers
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.measuring import measure_tolerance
from graphparity.mode import Mode, Traits
from graphparity.pairing import Spelling, spelling_of
from graphparity.result import Finding
from graphparity.rule.compare import unfit_reference
from graphparity.rule.tolerance import Fixed, Tolerance, fixed_tolerance
from graphparity.runner import Facts, RunSpec
from graphparity.schema import to_data
from graphparity.trace import Trace
from graphparity.workers.worker import Progress, Worker, open_runner
from graphparity.workloads.build import build_workload
from graphparity.workloads.shapes import aim
from graphparity.workloads.workload import Workload

_SHOWN_PROMPT_TOKENS = 128


@dataclass(frozen=True, eq=False)
class Baseline:
    workload: Workload
    facts: Facts
    reference: Trace
    tolerance: Tolerance
    findings: tuple[Finding, ...] = ()  # where the reference itself is not what the case expects
    spelling: Spelling = ()
    prompts: tuple[str, ...] = ()  # the end of each request's, as text


class Baselines:
    """Keeps baselines, and failures to get one, for the length of one run. Threads may share it."""

    def __init__(self) -> None:
        self._known: dict[str, Baseline | CouldNotRun] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get(self, case: Case, mode: Mode, progress: Progress) -> Baseline:
        unmeasured = self.unmeasured(case, mode, progress)
        return self._once(_key(case, mode), partial(_with_tolerance, case, unmeasured, progress))

    def unmeasured(self, case: Case, mode: Mode, progress: Progress) -> Baseline:
        """Enough to run a candidate, not to judge it. Fails at once if measuring is known to."""
        key = _key(case, mode)
        if isinstance(failure := self._known.get(key), CouldNotRun):
            raise failure
        return self._once(f"unmeasured {key}", partial(_run_reference, case, aim(mode.traits), progress))

    def run_references(
        self, case: Case, modes: Sequence[Mode], progress: Progress
    ) -> list[tuple[Mode, Baseline]]:
        """Each distinct reference that ran, unmeasured, with one of the modes that it serves."""
        ran = []
        for mode in {_key(case, mode): mode for mode in modes}.values():
            with suppress(CouldNotRun):  # kept, for each of its modes to report
                ran.append((mode, self.unmeasured(case, mode, progress)))
        return ran

    def measure(self, case: Case, mode: Mode, progress: Progress) -> None:
        """Do the work of `get` ahead of need."""
        with suppress(CouldNotRun):
            self.get(case, mode, progress)

    def compute(self, key: str, run: Callable[[], Baseline]) -> Baseline | CouldNotRun:
        """Called once for each key; a subclass may share the work between processes."""
        try:
            return run()
        except CouldNotRun as failure:
            return failure

    def _once(self, key: str, run: Callable[[], Baseline]) -> Baseline:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._known:
                self._known[key] = self.compute(key, run)
        if isinstance(found := self._known[key], CouldNotRun):
            raise found
        return found


def _key(case: Case, mode: Mode) -> str:
    """The user's prompts leave a mode only the number of steps to decide."""
    traits = aim(mode.traits)
    shaping = traits if case.prompts is None else bool(traits.draft_length and not case.steps)
    return json.dumps([{**to_data(case), "modes": None, "twin": None}, to_data(shaping)], sort_keys=True)


def run_baseline(case: Case, source: Traits | Workload, progress: Progress) -> Baseline:
    """Run the reference on a given workload, or on the one built for these traits, and measure its noise."""
    return _with_tolerance(case, _run_reference(case, source, progress), progress)


def _with_tolerance(case: Case, unmeasured: Baseline, progress: Progress) -> Baseline:
    tolerance = fixed_tolerance(case) or measure_tolerance(case, unmeasured, progress)
    return replace(unmeasured, tolerance=tolerance)


def _run_reference(case: Case, source: Traits | Workload, progress: Progress) -> Baseline:
    with open_runner(RunSpec(case, case.reference), f"the reference ({case.reference})", progress) as runner:
        facts: Facts = runner.ask("describe")
        if isinstance(source, Workload):
            workload = source
        else:
            workload = build_workload(case, source, facts, partial(runner.ask, "encode"))
        reference: Trace = runner.ask("run", workload, None)
        if problem := unfit_reference(workload, reference):
            raise CouldNotRun(problem)
        findings: tuple[Finding, ...] = ()
        if case.golden_answers:
            findings = check_answers(case.golden_answers, workload, reference, partial(runner.ask, "decode"))
        return Baseline(
            workload,
            facts,
            reference,
            Fixed(),
            findings,
            spelling_of(runner),
            _prompt_texts(workload, runner),
        )


def _prompt_texts(workload: Workload, runner: Worker) -> tuple[str, ...]:
    ends = [request.prompt[-_SHOWN_PROMPT_TOKENS:] for request in workload.requests]
    try:
        texts = runner.ask("decode", ends)
    except (UsageError, CouldNotRun):  # they are only for show
        return ()
    cut = (len(request.prompt) > _SHOWN_PROMPT_TOKENS for request in workload.requests)
    return tuple("…" * is_cut + text for is_cut, text in zip(cut, texts, strict=True))
