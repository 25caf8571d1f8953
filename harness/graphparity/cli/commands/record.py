"""Write one side's trace to a file, for `graphparity compare`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.check import Verdict
from graphparity.base.errors import CouldNotRun, UsageError
from graphparity.base.files import require_writable
from graphparity.base.mode import Mode, parse_mode
from graphparity.base.text import plural, printable
from graphparity.cli.case_flags import add_case_flags, case_options, single_side
from graphparity.cli.outputs import add_quiet
from graphparity.cli.progress import show_progress
from graphparity.flow.api import read_case
from graphparity.flow.preflight import preflight
from graphparity.rule.compare import unfit_reference
from graphparity.rule.tolerance import DEFAULT_ATOL
from graphparity.traces.file import Recording, read_trace, write_trace
from graphparity.traces.record import record_free, record_guided

_TWO_SIDED = (
    "reference",
    "atol",
    "decode_atol",
    "exact",
    "strict_prefill",
    "twin",
    "modules",
    "golden_answers",
)
_WORKLOAD = ("prompts", "prompt_json", "steps", "batch_size", "effort", "update_weights", "aim")


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser, one_side=True)
    for action in parser._actions:
        if action.dest in _TWO_SIDED:
            action.help = argparse.SUPPRESS
        elif action.dest == "mode":
            action.help = f"the side to run (default: {registry.PLAIN})"
    flag = parser.add_argument_group("recording").add_argument
    flag("-o", "--out", required=True, metavar="FILE", help="where to write the trace")
    flag("--guide", metavar="FILE", help="run this trace's workload, forced by its tokens")
    flag("--aim", metavar="SPEC", help="build the workload for this mode, which will be recorded later")
    flag("--no-noise", action="store_true", help="measure no noise; compare will then need --atol")
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    case = case_of(arguments)
    side = case.reference
    traits = parse_mode(arguments.aim or side).traits
    guide = _read_guide(arguments) if arguments.guide else None
    require_writable(arguments.out)
    preflight(case, side)
    with show_progress(arguments.quiet) as progress:
        try:
            recording = record_guided(case, guide, progress) if guide else record_free(case, traits, progress)
        except CouldNotRun as failure:
            for line in failure.output.splitlines():
                progress(f"| {line}")
            raise
    write_trace(arguments.out, recording)
    trace = recording.trace
    how = "forced" if trace.forced else "free, with its noise" if recording.measured else "free"
    size = f"{plural(len(trace.tokens), 'step')} of {plural(trace.request_count, 'request')}"
    for line in (f"wrote {arguments.out}: {side}, {size}, {how}", *trace.doubts):
        print(printable(line))
    return Verdict.UNVERIFIED.exit_code if trace.doubts else 0


def case_of(arguments: argparse.Namespace) -> Case:
    options: dict[str, Any] = {**case_options(arguments), "reference": _side(arguments)}
    case = read_case(modes=[], **options)
    return replace(case, atol=DEFAULT_ATOL) if arguments.no_noise else case


def _side(arguments: argparse.Namespace) -> Mode:
    for name in _TWO_SIDED:
        value = getattr(arguments, name)
        if value is not None and value is not getattr(Case, name, None):
            raise UsageError(f"{name.replace('_', '-')} concerns two sides; give it to compare or check")
    return single_side(arguments, "record")


def _read_guide(arguments: argparse.Namespace) -> Recording:
    for name in _WORKLOAD:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise UsageError(f"--guide brings its own workload; remove --{name.replace('_', '-')}")
    if Path(arguments.guide).resolve() == Path(arguments.out).resolve():
        raise UsageError("--out would overwrite the guide; name another file")
    guide = read_trace(arguments.guide)
    if guide.trace.forced:
        raise UsageError(f"{arguments.guide} was itself forced; give the trace that ran free")
    if problem := unfit_reference(guide.workload, guide.trace):
        raise UsageError(f"{arguments.guide} cannot be a guide: {problem}")
    return guide
