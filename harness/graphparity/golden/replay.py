"""One mode against a golden file: the stored workload, the stored tokens, the stored noise."""

import time
from dataclasses import dataclass, replace
from functools import partial

from graphparity.answers import check_answers
from graphparity.engine import engine_of
from graphparity.engine_check import require_comparable
from graphparity.errors import CouldNotRun
from graphparity.flow import judge
from graphparity.golden.change import changed_provenance
from graphparity.golden.record import Golden, as_baseline
from graphparity.golden.target import Target
from graphparity.mode import Mode, Part, Stage
from graphparity.preflight import preflight
from graphparity.result import Check, Coverage
from graphparity.rule.compare import unfit_reference
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Path, Trace
from graphparity.workers.worker import Progress, open_runner


@dataclass(frozen=True)
class _Stored(Part):
    """Stands where the reference's mode would, so that findings name the file."""

    name = "the golden file"
    stage = Stage.ENGINE


def replay(target: Target, golden: Golden, mode: Mode, progress: Progress) -> Check:
    case, started = target.case, time.monotonic()
    baseline = as_baseline(golden, case, Path(ran=(_Stored.name,)))
    is_reference = mode == case.reference
    name = f"the {'reference' if is_reference else 'candidate'} ({mode})"
    try:
        if refusal := preflight(case, mode):
            raise refusal
        with open_runner(RunSpec(case, mode), name, progress) as runner:
            facts: Facts = runner.ask("describe")
            if not is_reference:
                require_comparable(case, mode, baseline, facts, runner)
            trace: Trace = runner.ask("run", golden.workload, baseline.reference.guide())
            if is_reference and case.golden_answers and not unfit_reference(golden.workload, trace):
                wrong = check_answers(
                    case.golden_answers, golden.workload, trace, partial(runner.ask, "decode")
                )
                baseline = replace(baseline, findings=wrong)
    except CouldNotRun as failure:
        return target.not_run(mode, failure)
    against_file = replace(case, reference=Mode((_Stored(),)), modes=(mode,))
    if is_reference and engine_of(mode):  # judged as an engine, it would have to show a fast path
        check = judge(against_file, Mode(), baseline, trace, facts)
        check = replace(check, mode=str(mode), engine=mode.engine, coverage=Coverage())
    else:
        check = judge(against_file, mode, baseline, trace, facts)
    return replace(
        check,
        case=case if is_reference else replace(case, modes=(mode,)),
        rerun=target.check_command,
        notes=(*check.notes, *(changed_provenance(golden, check.provenance) if is_reference else ())),
        seconds=round(time.monotonic() - started, 2),
    )
