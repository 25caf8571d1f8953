"""`graphparity hunt`."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from graphparity.base import __version__, registry
from graphparity.base.files import read_text, require_writable
from graphparity.base.words import first_few, plural, printable
from graphparity.checks.api import make_case
from graphparity.cli.flags import add_options, command
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, write_outputs
from graphparity.cli.progress import show_progress
from graphparity.errors import UsageError
from graphparity.hunt.cells import Chooser
from graphparity.hunt.record import JOURNAL, Catch, Record
from graphparity.hunt.report import REPORT, RESULT, SCRIPT
from graphparity.hunt.screen import CellOutcome
from graphparity.hunt.search import PLAINEST_MODEL, Hunt
from graphparity.reports.page import Page, Table, result_page
from graphparity.results.check import Verdict
from graphparity.results.result import Result
from graphparity.store.results import read_result
from graphparity.workers.worker import worker_for

_OPTIONS = ("reference", "dtype", "device", "quantization", "trust_remote_code", "seed", "timeout")
_SHOWN_MODELS, _TIMEOUT = 6, 180.0
_tiny_models: Callable[[], tuple[list[str], dict[str, str]]] = registry.TINY_MODELS


def _flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("models", nargs="*", metavar="MODEL", help="default: every architecture that can be built small")
    flag("--mode", action="append", required=True, metavar="SPEC", help="may repeat")
    flag("--minutes", type=float, default=10, metavar="N", help="how long to search (default: %(default)s)")
    examples = "such as 'generate: prefill_chunk_size=5' or 'quantization=int8'; may repeat"
    flag("--setting", action="append", default=[], metavar="TEXT", help=f"one more to cross, {examples}")
    flag("--known", type=Path, metavar="FILE", help="names of findings to skip, each at the start of a line")
    flag("--jobs", type=int, default=1, metavar="N", help="cells to run at once (default: %(default)s)")
    flag("--out", type=Path, default=Path("hunt"), metavar="DIR", help="for reports, and to resume from")
    flag(
        "--timeout",
        type=float,
        default=_TIMEOUT,
        metavar="S",
        help="for a silent worker (default: %(default)s)",
    )
    add_options(parser, set(_OPTIONS) - {"timeout"})
    add_outputs(parser)
    add_quiet(parser)


@command("hunt", _flags)
def run_hunt_command(arguments: argparse.Namespace) -> int:
    """Search models and settings for wrong output, and write a report for each cause."""
    if not (0 < arguments.minutes < math.inf and 1 <= arguments.jobs <= 256):
        raise UsageError("--minutes must be above 0, and --jobs from 1 to 256")
    options = {"reference": registry.PLAIN}
    options |= {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    base = make_case(PLAINEST_MODEL, arguments.mode, **options)
    require_outputs(arguments, reads=[arguments.known])
    require_writable(arguments.out / JOURNAL)
    lines = read_text(arguments.known).lower().splitlines() if arguments.known else []
    known = {word for line in lines for word in re.findall(r"\w+", line)[:1]}
    with worker_for(base, "the list of models") as worker:
        every, versions = worker.call(_tiny_models)
    chooser = Chooser(base, arguments.models or every, base.modes, arguments.setting)
    record = Record(arguments.out)
    record.resume({"graphparity": __version__, **versions, **options, "timeout": None})
    with show_progress(arguments.quiet) as progress:
        seconds = 60 * arguments.minutes
        hunt = Hunt(
            base, chooser, record, known, seconds, progress, lambda x: progress.say(_in_words(x, record))
        )
        hunt.run(arguments.jobs)
    new = [cause for cause, catch in record.catches.items() if not (catch.is_known or cause.name in known)]
    print(f"\n{_summary(record)}", flush=True)
    write_outputs(arguments, record, _page)
    if new or CellOutcome.AGREED in record.counts or record.catches:
        return (Verdict.MISMATCH if new else Verdict.PASS).exit_code
    print(
        "no fast path was shown to have run:",
        *{printable(x.reason) for x in list(record.sightings.values())[:3]},
        sep="\n  ",
    )
    return Verdict.UNVERIFIED.exit_code


def _in_words(catch: Catch, record: Record) -> str:
    folder, cause = record.folder / catch.cause.name, catch.cause
    if catch.is_known:
        return printable(f"KNOWN  {cause.name}  {cause}")
    offered = f"a plain script shows it: {folder / SCRIPT}" if catch.script else "no plain script shows it"
    lines = [
        f"FOUND  {cause.name}  {cause}",
        f"  {catch.cell.model}: {catch.smallest}",
        f"  {offered}",
        f"  report: {folder / REPORT}",
    ]
    return "\n".join(map(printable, lines))


def _rows(record: Record) -> list[tuple[str, ...]]:
    return [
        (
            cause.name,
            "known" if catch.is_known else "script" if catch.script else "no script",
            str(cause),
            first_few(record.models_of(cause), _SHOWN_MODELS),
        )
        for cause, catch in record.catches.items()
    ]


def _summary(record: Record) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in record.counts.items())
    lines = [f"{name}  {state:9}  {cause}: {models}" for name, state, cause, models in _rows(record)]
    lines.append(f"{plural(len(record.sightings), 'cell')}: {counts}. Causes: {len(record.catches)}.")
    return "\n".join(map(printable, lines))


def _page(record: Record) -> Page:
    results = (record.folder / cause.name / RESULT for cause in record.catches)
    page = result_page(
        Result(tuple(check for path in results if path.exists() for check in read_result(path).checks))
    )
    table = Table("Causes", [("name", "shown by", "cause", "models"), *_rows(record)])
    return replace(page, title=_summary(record).splitlines()[-1], tables=[table])
