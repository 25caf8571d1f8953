"""Today's reference, and each mode, against a golden file. It writes nothing."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphparity.errors import CouldNotRun, UsageError
from graphparity.golden.change import changed_inputs, changed_weights
from graphparity.golden.file import Damaged, read_golden
from graphparity.golden.record import Golden
from graphparity.golden.replay import replay
from graphparity.golden.target import OUTCOMES, OpTarget, Outcome, Report, Target
from graphparity.golden.weights import weigh
from graphparity.ops.golden import check_op_golden
from graphparity.result import Check, Verdict
from graphparity.schema import to_data
from graphparity.workers.worker import Progress, silent

# Given a key and a computation, returns its value; it may remember one for the length of a run.
Once = Callable[[str, Callable[[], Any]], Any]


def every_time(key: str, compute: Callable[[], Any]) -> Any:
    return compute()


def check_golden(target: Target | OpTarget, progress: Progress = silent, once: Once = every_time) -> Report:
    if isinstance(target, OpTarget):
        return check_op_golden(target)
    update = f"`{target.update_command}`"
    if not target.path.exists():
        return Report.not_compared(
            target, Outcome.MISSING, f"there is no golden file; write it with {update}"
        )
    try:
        golden = read_golden(target.path)
        reference, stale = replay_reference(target, golden, progress, once)
        if stale or reference is None:
            return Report.not_compared(target, Outcome.STALE, *stale, f"if that is meant, run {update}")
        checks = (reference, *(replay(target, golden, mode, progress) for mode in target.modes))
    except Damaged as error:
        return Report.not_compared(target, Outcome.INVALID, f"{error}; restore it, or run {update}")
    except UsageError as error:
        return Report.not_compared(target, Outcome.INVALID, str(error))
    moved = any(finding.kind != "golden-answer" for finding in reference.findings)
    drifted = (f"the reference itself has moved; if that is meant, run {update}",)
    outcome = OUTCOMES[Verdict.worst(check.verdict for check in checks)]
    return Report(target, outcome, checks, drifted if moved else ())


def replay_reference(
    target: Target, golden: Golden, progress: Progress, once: Once
) -> tuple[Check | None, list[str]]:
    """Today's reference against the file, or else the reasons why the file is stale."""
    case = target.case
    if stale := changed_inputs(golden, case):
        return None, stale

    def run() -> tuple[Check, list[str]]:
        check = replay(target, golden, case.reference, progress)
        try:
            return check, [] if check.unavailable else changed_weights(golden, weigh(case, progress))
        except CouldNotRun as failure:
            return target.not_run(case.reference, failure) if check.ok else check, []

    content = json.dumps([{**to_data(case), "modes": None}, to_data(golden)])
    check, stale = once(hashlib.sha256(content.encode()).hexdigest(), run)
    return None if stale else replace(check, rerun=target.check_command), stale
