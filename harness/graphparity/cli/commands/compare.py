"""Judge a candidate's trace against a reference's. It needs numpy alone."""

import argparse
from dataclasses import replace
from pathlib import Path

from graphparity.errors import UsageError
from graphparity.files import require_writable
from graphparity.recording import choose_tolerance, given_tolerance, judge_recordings
from graphparity.reports.json_file import write_json
from graphparity.reports.text import render
from graphparity.trace_file import read_trace


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("reference", metavar="REFERENCE", help="the trace to trust")
    flag("candidate", metavar="CANDIDATE", help="the trace of the fast path")
    flag("--atol", type=float, metavar="X", help="a fixed tolerance in place of the reference's measured one")
    flag("--decode-atol", type=float, metavar="X", help="the same for decode (default: twice --atol)")
    flag("--strict-prefill", action="store_true", help="a flipped prefill token fails even in a tie")
    flag("--waive-evidence", action="store_true", help="pass without proof that the fast path ran")
    flag("--json", metavar="FILE", help="also write the result here")


def run(arguments: argparse.Namespace) -> int:
    fixed = given_tolerance(arguments.atol, arguments.decode_atol)
    traces = {Path(name).resolve() for name in (arguments.reference, arguments.candidate)}
    if len(traces) == 1:
        raise UsageError("a trace is its own reference, which proves nothing; name two files")
    if arguments.json:
        if Path(arguments.json).resolve() in traces:
            raise UsageError("--json would overwrite a trace; name another file")
        require_writable(arguments.json)
    reference, candidate = read_trace(arguments.reference), read_trace(arguments.candidate)
    if arguments.waive_evidence:
        candidate = replace(candidate, waive_evidence=True)
    tolerance = choose_tolerance(reference, candidate, fixed, arguments.strict_prefill)
    result = judge_recordings(
        reference, candidate, tolerance, "if you know that it did, add --waive-evidence"
    )
    print(render(result), flush=True)
    if arguments.json:
        write_json(arguments.json, result)
    return result.verdict.exit_code
