"""Judge a candidate's trace against a reference's. It needs numpy alone."""

import argparse
from dataclasses import replace
from pathlib import Path

from graphparity.base.case import Case
from graphparity.base.errors import UsageError
from graphparity.cli.outputs import add_outputs, require_outputs, show_result
from graphparity.traces.compare import compare_recordings
from graphparity.traces.file import read_trace


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("reference", metavar="REFERENCE", help="the trace to trust")
    flag("candidate", metavar="CANDIDATE", help="the trace of the fast path")
    flag("--atol", type=float, metavar="X", help="a fixed tolerance in place of the reference's measured one")
    flag("--decode-atol", type=float, metavar="X", help="the same for decode (default: twice --atol)")
    flag("--exact", action="store_true", help="log-probabilities must agree bit for bit")
    flag("--strict-prefill", action="store_true", help="a flipped prefill token fails even in a tie")
    flag("--waive-evidence", action="store_true", help="pass without proof that the fast path ran")
    add_outputs(parser, html=False)


def run(arguments: argparse.Namespace) -> int:
    rule = {name: getattr(arguments, name) for name in ("atol", "decode_atol", "exact", "strict_prefill")}
    options = Case.build(model="traces", modes=[], **rule)
    traces = {Path(name).resolve() for name in (arguments.reference, arguments.candidate)}
    if len(traces) == 1:
        raise UsageError("a trace is its own reference, which proves nothing; name two files")
    require_outputs(arguments, reads=[arguments.reference, arguments.candidate])
    reference, candidate = read_trace(arguments.reference), read_trace(arguments.candidate)
    if arguments.waive_evidence:
        candidate = replace(candidate, waive_evidence=True)
    result = compare_recordings(reference, candidate, options)
    return show_result(arguments, result)
