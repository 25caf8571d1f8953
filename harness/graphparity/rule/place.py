"""Where a finding is, in words: its request, its row and batch, and its step."""

from dataclasses import replace

from graphparity.base.check import Finding
from graphparity.base.trace import Path, Trace
from graphparity.base.workload import Workload

_IN_A_PROMPT = {"decode-token": "prompt-token", "decode-logprob": "prompt-logprob"}


def with_place(finding: Finding, workload: Workload, candidate: Trace) -> Finding:
    if finding.request is None or finding.step is None:
        return finding
    paths = (
        candidate.paths[candidate.span(finding.request)] if finding.request < candidate.request_count else ()
    )
    path = paths[finding.step] if finding.step < len(paths) else Path()
    row, size = workload.seat(finding.request)
    seat, kind = path.story or f"row {row} of a batch of {size}", finding.kind
    if workload.scored[finding.request]:
        when = f"the scores at prompt position {len(workload.requests[finding.request].prompt) - 1}"
        kind = _IN_A_PROMPT.get(kind, kind)
    else:
        when = f"decode step {finding.step}" if finding.step else "prefill"
        if path.rows and path.rows != size and not path.story:
            seat += f", {path.rows} still running"
        if path.rows and path.padded_to and path.padded_to > path.rows:
            seat += f", padded to {path.padded_to}"
    if workload.batch_of(finding.request).updated:
        when += ", after the weight update"
    return replace(
        finding, kind=kind, place=f"request {finding.request} ({seat}), {when}", schedule=path.story
    )
