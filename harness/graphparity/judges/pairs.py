"""Which steps of two traces saw the same context and can be compared, and where each one stands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphparity.base.judgement import Finding
from graphparity.base.workload import Workload
from graphparity.trace import Bools, Ints, Path, Trace

_IN_A_PROMPT = {"decode-token": "prompt-token", "decode-logprob": "prompt-logprob"}


@dataclass(frozen=True, eq=False)
class Pairs:
    """The compared steps: each one's request, step number, and row in both traces."""

    requests: Ints
    steps: Ints
    reference_rows: Ints
    candidate_rows: Ints
    prefill: Bools  # a request's first token, and no mere position of a scored prompt
    findings: tuple[Finding, ...] = ()  # steps that one side lacks

    def __len__(self) -> int:
        return len(self.steps)

    def only(self, kept: Bools) -> "Pairs":
        columns = (self.requests, self.steps, self.reference_rows, self.candidate_rows)
        requests, steps, ours, theirs = (column[kept] for column in columns)
        return Pairs(requests, steps, ours, theirs, self.prefill[kept], self.findings)


def malformed(trace: Trace) -> str | None:
    """Why these arrays are not a trace at all."""
    offsets, steps = trace.offsets, len(trace.tokens)
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != steps or (np.diff(offsets) < 0).any():
        return "its offsets do not fit its steps"
    if steps == 0:
        return "it is empty"
    for name, column in vars(trace).items():
        if name != "offsets" and (isinstance(column, np.ndarray) or name == "paths") and len(column) != steps:
            return f"its {name} cover {len(column)} of {steps} steps"
    if trace.top_ids.ndim != 2 or trace.top_ids.shape != trace.top_logprobs.shape or not trace.top_ids.size:
        return "it has no top tokens"
    return None


def incomplete(workload: Workload, trace: Trace) -> str | None:
    """Why a trace cannot serve as the reference for this workload."""
    if trace.request_count != len(workload.requests):
        return f"it has {trace.request_count} of {len(workload.requests)} requests"
    for number, request in enumerate(workload.requests):
        if not request.ends_with(tokens := trace.tokens[trace.span(number)].tolist()):
            return f"request {number} has {len(tokens)} of {request.steps} steps"
    return None


def align(reference: Trace, candidate: Trace, scored: Sequence[bool] = ()) -> Pairs:
    """Pair the steps: all of a forced run; a free run's up to and including its first divergence."""
    counts, findings = [], []
    for request in range((candidate if candidate.stopped_early else reference).request_count):
        expected = reference.tokens[reference.span(request)]
        actual = (
            candidate.tokens[candidate.span(request)] if request < candidate.request_count else expected[:0]
        )
        shared = min(len(expected), len(actual))
        flips = [] if candidate.forced else np.flatnonzero(expected[:shared] != actual[:shared]).tolist()
        counts.append(flips[0] + 1 if flips else shared)
        if not flips and len(actual) != len(expected):
            message = f"the reference has {len(expected)} tokens, and the candidate has {len(actual)}"
            findings.append(Finding("length", message, request, shared))
    if (extra := candidate.request_count - reference.request_count) > 0:
        findings.append(Finding("length", f"the candidate answered {extra} requests that nobody made"))
    requests = np.repeat(np.arange(len(counts)), counts)
    steps = np.arange(len(requests)) - np.cumsum([0, *counts])[requests]
    rows = reference.offsets[requests] + steps, candidate.offsets[requests] + steps
    prefill = (steps == 0) & ~np.isin(requests, np.flatnonzero(scored))
    pairs = Pairs(requests, steps, *rows, prefill, tuple(findings))
    return pairs if candidate.left_out is None else pairs.only(~candidate.left_out[rows[1]])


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
    seat = ", ".join([seat, *workload.requests[finding.request].inputs.words])
    if workload.batch_of(finding.request).updated:
        when += ", after the weight update"
    return replace(
        finding, kind=kind, place=f"request {finding.request} ({seat}), {when}", schedule=path.story
    )
