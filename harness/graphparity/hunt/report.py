"""Shrinks a confirmed finding, and writes a report with a script that has no graphparity in it."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from pprint import pformat
from string import Template

from graphparity.base import registry
from graphparity.base.files import write_text
from graphparity.base.judgement import Finding
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.words import printable, silent
from graphparity.base.workload import Request, Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.explain.rerunner import OutOfTime, Rerunner
from graphparity.explain.shrink import Shrinker, trigger_in_words
from graphparity.hunt.record import Catch
from graphparity.hunt.screen import Screened
from graphparity.results.check import open_check
from graphparity.results.result import Result, write_json
from graphparity.workers.worker import worker_for

SCRIPT, REPORT, RESULT = "reproduce.py", "report.md", "result.json"
_SHRINKING_SECONDS, _LONGER = 15, 32
_SHOWN = 7  # the script's exit code when its control is right and the fast path is not

_model_source: Callable[[Case], tuple[str, dict[str, str]]] = registry.MODEL_SOURCE


def write_report(folder: Path, catch: Catch, case: Case, first: Screened, confirmed: Screened) -> Catch:
    workload = whole = _trigger_alone(first, catch.cause.trigger)
    smallest = first.sighting.reason
    if whole and first.check:
        workload, smallest = _shrunk(case, whole, first.check.tally.sensitivity) or (whole, smallest)
    with worker_for(case, "the model's source") as worker:
        model, versions = worker.call(_model_source, case)
    printed = ""
    # The script draws other weights, on which a trigger that was shrunk to its edge may not fire.
    for each in dict.fromkeys(filter(None, (workload, whole and _longer(whole)))):
        printed = printed or _offer_script(folder / SCRIPT, case, each, model)
    catch = replace(catch, smallest=smallest, rerun=open_check(case, case.modes[0]).rerun, script=printed)
    if confirmed.check:
        write_json(folder / RESULT, Result((confirmed.check,)))
    lines = [
        f"# Wrong output: {catch.cause}",
        f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}.",
        f"The smallest trigger: {smallest}.",
        f"Run {SCRIPT}. Its control passes, and the same requests fail with these settings:"
        if printed
        else "",
        printed,
        "It was found by this command:",
        catch.rerun,
    ]
    # Indented lines are code, so nothing in them is markup.
    text = (_indented(line) if line in (printed, catch.rerun) else _escaped(line) for line in lines if line)
    write_text(folder / REPORT, "\n\n".join(text) + "\n")
    return catch


def _longer(workload: Workload) -> Workload:
    """With more steps, in which a speculator is sure to propose something. A turn keeps its length."""

    def longer(request: Request) -> Request:
        return request if request.inputs.conversation else replace(request, steps=max(request.steps, _LONGER))

    return Workload(
        tuple(replace(x, requests=tuple(map(longer, x.requests))) for x in workload.batches if not x.scored)
    )


def _indented(text: str) -> str:
    return "\n".join(f"    {printable(line)}" for line in text.splitlines())


def _escaped(line: str) -> str:
    return "".join(f"\\{each}" if each in "\\`*[]<>&" else each for each in printable(line))


def _trigger_alone(screened: Screened, trigger: str) -> Workload | None:
    """The batch that has the trigger, after any turns that came before it."""
    if (workload := screened.workload) is None:
        return None
    number = screened.requests[screened.sighting.triggers.index(trigger)]
    is_turn = workload.requests[number].inputs.conversation
    wanted = (
        batch
        for numbers, batch in workload.numbered()
        if number in numbers or (is_turn and numbers.start < number and batch.requests[0].inputs.conversation)
    )
    return Workload(tuple(wanted))


def _shrunk(case: Case, workload: Workload, limit: float | None) -> tuple[Workload, str] | None:
    """It runs under the limit that was measured already, which spares an oracle for each try."""
    rerunner = Rerunner(replace(case, atol=limit, modules=False), _SHRINKING_SECONDS, silent)
    found: list[tuple[Workload, str]] = []

    def fails(smaller: Workload) -> Finding | None:
        check = rerunner.attempt(smaller)
        found.extend((check.workload or smaller, trigger_in_words(smaller, x)) for x in check.findings[:1])
        return next(iter(check.findings), None)

    with suppress(OutOfTime, CouldNotRun, UsageError):
        if finding := fails(workload):
            Shrinker(workload, finding, fails).shrink()
    return found[-1] if found else None


def _offer_script(path: Path, case: Case, workload: Workload, model: str) -> str:
    """What the script prints. It is kept only if it shows the fault."""
    part, *others = case.modes[0].parts
    if others or not (part.script and model) or workload.needs or case.dtype != FULL_PRECISION:
        return ""
    batches = [
        [
            {"prompt": list(r.prompt), "steps": r.steps, "conversation": r.inputs.conversation}
            for r in batch.requests
        ]
        for batch in workload.batches
    ]
    package, _, name = part.script.partition(":")
    values = {
        "settings": pformat(part.script_settings()),
        "batches": pformat(batches, compact=True, width=110, sort_dicts=False),
    }
    write_text(path, Template(files(package).joinpath(name).read_text()).substitute(values, model=model))
    with suppress(subprocess.TimeoutExpired):
        ran = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=case.timeout)
        if ran.returncode == _SHOWN:
            return ran.stdout.strip()
    path.unlink()
    return ""
