"""Runs each module of a changed model, and then the plain one on the same input."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base import registry
from graphparity.base.files import scratch_folder
from graphparity.base.words import Progress
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity.judges.run import Side
from graphparity.mode import Mode, Stage
from graphparity.runner import RunSpec
from graphparity.stats.modules import ModuleReport
from graphparity.workers.worker import worker_for
from graphparity.workloads.sample import Sample, sample_of

_FAR = 1024  # a position at which a small error in an angle has grown large

# The first returns a recording, which only the second reads, and notes.
_record: Callable[[RunSpec, Workload, Sample, Path], tuple[Any, tuple[str, ...]]] = registry.MODULE_RECORDER
_examine: Callable[[RunSpec, Workload, Sample, Any], ModuleReport] = registry.MODULE_EXAMINER


def run_modules(case: Case, mode: Mode, reference: Side, progress: Progress) -> ModuleReport:
    """Record the candidate's modules on a sample of the reference's steps, and examine them.

    The plain modules get a worker of their own, since a patch may change classes and torch itself.
    """
    quick = case.effort == "quick" and case.prompts is None  # a far decode costs no far prefill here
    reach = min(_FAR, reference.facts.context) * quick
    facts = reference.facts
    sample = sample_of(
        reference.workload,
        reference.guide(),
        facts.weight_count,
        reach,
        facts.own_cache,
        chunks=bool(mode.at(Stage.SCHEDULE)),
    )
    try:
        with scratch_folder() as folder:
            with worker_for(case, "the candidate's modules", progress) as worker:
                recording, notes = worker.call(
                    _record, RunSpec(case, mode), reference.workload, sample, folder
                )
            with worker_for(case, "the plain modules", progress) as worker:
                plain = RunSpec(
                    case, Mode((*case.reference.at(Stage.MODEL), *mode.at(Stage.SCHEDULE))), role="reference"
                )
                report = worker.call(_examine, plain, reference.workload, sample, recording)
    except OSError as error:
        raise CouldNotRun(f"no temporary folder could hold the modules' inputs: {error}") from None
    if not (report.right or report.wrong):
        raise CouldNotRun("the two sides share no module")
    if left_out := [part.name for part in mode.parts if part.stage not in (Stage.MODEL, Stage.SCHEDULE)]:
        notes = (f"the modules were judged without {' and '.join(left_out)}", *notes)
    return replace(report, notes=notes)
