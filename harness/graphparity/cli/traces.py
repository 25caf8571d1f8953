"""The commands for sides that run apart."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base.precisions import canonical_precision
from graphparity.base.words import plural, printable, telling_lines
from graphparity.case import Case, Role, options_of
from graphparity.checks.api import read_case
from graphparity.checks.traces import compare_recordings, record_free, record_guided
from graphparity.cli.flags import add_case_flags, add_options, case_options, command, single_side
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, show_result
from graphparity.cli.progress import show_progress
from graphparity.errors import CouldNotRun, UsageError
from graphparity.flow.preflight import require_runnable
from graphparity.judges.comparison import unfit_reference
from graphparity.mode import Mode, parse_mode
from graphparity.results.check import Verdict
from graphparity.stats.constants import DEFAULT_ATOL
from graphparity.store.baseline import Recording, read_trace, write_trace

_OF_COMPARE = ("atol", "decode_atol", "exact", "strict_prefill")


def _record_flags(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser, without=["fail_fast", "cache"], one_side=True)
    for action in (action for action in parser._actions if action.dest in options_of(Role.TWO_SIDED)):
        action.help = argparse.SUPPRESS
    flag = parser.add_argument_group("recording").add_argument
    flag("-o", "--out", required=True, metavar="FILE", help="where to write the trace")
    flag("--guide", metavar="FILE", help="run this trace's workload, forced by its tokens")
    flag("--aim", metavar="SPEC", help="build the workload for this mode, which will be recorded later")
    flag(
        "--precision",
        type=canonical_precision,
        metavar="P",
        help="measure the noise for a candidate of this precision, such as int8",
    )
    flag("--no-noise", action="store_true", help="measure no noise; compare will then need --atol")
    add_quiet(parser)


@command("record", _record_flags)
def run_record_command(arguments: argparse.Namespace) -> int:
    """Write one side's trace to a file, for `graphparity compare`."""
    case = case_of(arguments)
    side = case.reference
    aim = parse_mode(arguments.aim or side)
    guide = _read_guide(arguments) if arguments.guide else None
    if guide and guide.workload.updates_weights:
        case = replace(case, seed=_seed_of(guide, arguments))
    require_outputs(arguments, arguments.out)
    require_runnable(case, side)
    with show_progress(arguments.quiet) as progress:
        try:
            recording = (
                record_guided(case, guide, progress)
                if guide
                else record_free(case, aim.traits, progress, arguments.precision or aim.precision)
            )
        except CouldNotRun as failure:
            progress.clear()
            for line in telling_lines(failure.output.splitlines()):
                print(printable(f"| {line}"), file=sys.stderr)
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
    for name in options_of(Role.TWO_SIDED):
        if getattr(arguments, name) is not None:
            raise UsageError(f"{name.replace('_', '-')} concerns two sides; give it to compare or check")
    return single_side(arguments, "record")


def _read_guide(arguments: argparse.Namespace) -> Recording:
    for name in (*options_of(Role.WORKLOAD), "prompt_json", "aim", "precision"):
        if getattr(arguments, name, None) is not None:
            raise UsageError(f"--guide brings its own workload; remove --{name.replace('_', '-')}")
    if Path(arguments.guide).resolve() == Path(arguments.out).resolve():
        raise UsageError("--out would overwrite the guide; name another file")
    guide = read_trace(arguments.guide)
    if guide.trace.forced:
        raise UsageError(f"{arguments.guide} was itself forced; give the trace that ran free")
    if problem := unfit_reference(guide.workload, guide.trace):
        raise UsageError(f"{arguments.guide} cannot be a guide: {problem}")
    return guide


def _seed_of(guide: Recording, arguments: argparse.Namespace) -> int:
    seeds = {guide.seed, arguments.seed} - {None}
    if len(seeds) != 1:
        fix = (
            f"it is {guide.seed}, so remove --seed" if seeds else "give the --seed that it was recorded with"
        )
        raise UsageError(f"{arguments.guide} updates the weights, and its seed decides them; {fix}")
    return int(seeds.pop() or 0)


def _compare_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("reference", metavar="REFERENCE", help="the trace to trust")
    flag("candidate", metavar="CANDIDATE", help="the trace of the fast path")
    add_options(parser, _OF_COMPARE)
    flag(
        "--precision",
        type=canonical_precision,
        metavar="P",
        help="what the candidate computes in, if its trace does not say",
    )
    flag("--waive-evidence", action="store_true", help="pass without proof that the fast path ran")
    add_outputs(parser, html=False)


@command("compare", _compare_flags)
def run_compare_command(arguments: argparse.Namespace) -> int:
    """Judge a candidate's trace against a reference's. It needs numpy alone."""
    rule = {name: getattr(arguments, name) for name in _OF_COMPARE}
    options = Case.build(model="traces", modes=[], **rule)
    traces = {Path(name).resolve() for name in (arguments.reference, arguments.candidate)}
    if len(traces) == 1:
        raise UsageError("a trace is its own reference, which proves nothing; name two files")
    require_outputs(arguments, reads=[arguments.reference, arguments.candidate])
    reference, candidate = read_trace(arguments.reference), read_trace(arguments.candidate)
    if arguments.waive_evidence:
        candidate = replace(candidate, waive_evidence=True)
    candidate = replace(candidate, precision=arguments.precision or candidate.precision)
    result = compare_recordings(reference, candidate, options)
    return show_result(arguments, result)
