"""Where a finding is, in words: its request, its row and batch, and its step."""

from dataclasses import replace

from graphparity.base.check import Finding
from graphparity.base.trace import Trace
from graphparity.base.workload import Workload

_IN_A_PROMPT = {"decode-token": "prompt-token", "decode-logprob": "prompt-logprob"}


def with_place(finding: Finding, workload: Workload, candidate: Trace) -> Finding:
    if finding.request is None or finding.step is None:
        return finding
    row, size = workload.seat(finding.request)
    seat = f"row {row} of a batch of {size}"
    if workload.scored[finding.request]:
        position = len(workload.requests[finding.request].prompt) - 1
        place = f"request {finding.request} ({seat}), the scores at prompt position {position}"
        return replace(finding, kind=_IN_A_PROMPT.get(finding.kind, finding.kind), place=place)
    paths = (
        candidate.paths[candidate.span(finding.request)] if finding.request < candidate.request_count else ()
    )
    for path in paths[finding.step : finding.step + 1]:
        if path.rows and path.rows != size:
            seat += f", {path.rows} still running"
        if path.rows and path.padded_to and path.padded_to > path.rows:
            seat += f", padded to {path.padded_to}"
    when = f"decode step {finding.step}" if finding.step else "prefill"
    return replace(finding, place=f"request {finding.request} ({seat}), {when}")
