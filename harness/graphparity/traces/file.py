"""A recording is one side of a check, run apart from the other. A trace file holds one, as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from graphparity.base import checksum
from graphparity.base.check import Noise
from graphparity.base.completions import bare_step
from graphparity.base.errors import UsageError
from graphparity.base.files import read_json, require_readable_size, write_text
from graphparity.base.result import json_text
from graphparity.base.rule_number import RULE, newer_rule
from graphparity.base.runner import UNKNOWN_VOCABULARY, Facts
from graphparity.base.schema import from_data, to_data
from graphparity.base.trace import Ints, Step, Trace
from graphparity.base.trace import Path as StepPath
from graphparity.base.workload import BATCH_SWITCHES, Batch, Request, Workload
from graphparity.flow.side import Side
from graphparity.rule.stored import read_measured, read_step, store_routes, store_step
from graphparity.rule.tolerance import Measured
from graphparity.traces.schema import FORMAT, SCHEMA, StoredStep, StoredTrace, flaws

_SAME_NAME = (
    "top_ids",
    "top_logprobs",
    "probe_logprobs",
    "vocab_mean",
    "vocab_nonfinite",
    "logit_scale",
    "jump",
)
_HEADER = ("rule", "engine", "model", "mode", "dtype", "vocabulary", "waive_evidence", "provenance")


@dataclass(frozen=True, eq=False)
class Recording:
    engine: str
    workload: Workload
    trace: Trace  # its evidence is in its features, counts and doubts
    model: str = ""
    mode: str = ""
    dtype: str = ""
    vocabulary: int | None = None
    fed: Ints | None = None  # [steps] the token that followed each step, if it was forced
    probe_ids: Ints | None = None  # [steps, probes]
    measured: Measured | None = None  # a reference's own noise
    waive_evidence: bool = False
    provenance: dict[str, Any] = field(default_factory=dict)
    rule: int = RULE

    def side(self, name: str) -> Side:
        """This recording as a side. A file gives no context length, so its checks claim no coverage."""
        facts = Facts(
            self.vocabulary or UNKNOWN_VOCABULARY, 0, provenance=self.provenance, engine=self.engine
        )
        return Side(name, facts, self.workload, self.trace)


def write_trace(path: str | Path, recording: Recording) -> None:
    trace, measured = recording.trace, recording.measured
    steps = _rows(trace, recording.fed, recording.probe_ids)
    anchor = _rows(measured.anchor, None, trace.top_ids) if measured else None
    requests = [
        {"batch": index, "prompt": request.prompt, "steps": steps[trace.span(number)]}
        | {name: True for name in BATCH_SWITCHES if getattr(batch, name)}
        | ({"arrives": request.arrives} if request.arrives else {})
        | ({"stop_ids": request.stop_ids, "max_steps": request.steps} if request.stop_ids else {})
        | ({"anchor": anchor[trace.span(number)]} if anchor else {})
        for index, (numbers, batch) in enumerate(recording.workload.numbered())
        for number, request in zip(numbers, batch.requests, strict=True)
    ]
    data = {
        "format": FORMAT,
        "schema": SCHEMA,
        **{name: getattr(recording, name) for name in _HEADER},
        **{name: getattr(trace, name) for name in ("tokens_only", "features", "doubts", "notes", "texts")},
        "evidence": trace.counts,
        "noise": measured and measured.noise,
        "routes": store_routes(measured, trace),
        "requests": requests,
    }
    if measured:
        data[checksum.KEY] = checksum.checksum_of(to_data(data))
    require_readable_size(path, text := json_text(data))
    write_text(path, text)


def read_trace(path: str | Path) -> Recording:
    stored = _read(path)
    try:
        return _recording(stored)
    except UsageError as error:
        raise UsageError(f"{path}: {error}; record it again") from None


def _recording(stored: StoredTrace) -> Recording:
    steps = [step for request in stored.requests for step in request.steps]
    forced = any(step.fed is not None for step in steps)
    trace = Trace.of(
        [_steps(request.steps, stored.tokens_only) for request in stored.requests],
        forced=forced,
        counts=stored.evidence,
        texts={int(id_): text for id_, text in stored.texts.items() if id_.isdecimal() and len(id_) < 11},
        **{name: getattr(stored, name) for name in ("tokens_only", "features", "doubts", "notes")},
    )
    workload, measured = _workload(stored), None
    if stored.noise:
        anchor = Trace.of(
            [_steps(each.anchor or (), stored.tokens_only, stored.noise) for each in stored.requests]
        )
        measured = read_measured(anchor, stored.noise, stored.routes, workload)
    if stored.routes:
        trace = replace(trace, routes=stored.routes.read(workload, trace.offsets)[0])
    return Recording(
        workload=workload,
        trace=trace,
        fed=np.array([step.fed or 0 for step in steps]) if forced else None,
        probe_ids=None if trace.probe_logprobs is None else np.array([step.probe_ids for step in steps]),
        measured=measured,
        **{name: getattr(stored, name) for name in _HEADER},
    )


def _workload(stored: StoredTrace) -> Workload:
    batches = [list(group) for _, group in groupby(stored.requests, lambda request: request.batch)]
    return Workload(
        tuple(
            Batch(
                tuple(Request(r.prompt, r.max_steps or len(r.steps), r.stop_ids, r.arrives) for r in batch),
                **{name: getattr(batch[0], name) for name in BATCH_SWITCHES},
            )
            for batch in batches
        )
    )


def _read(path: str | Path) -> StoredTrace:
    data = read_json(path, SCHEMA, "record it again")
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(
            f'{path} is not a trace: it lacks "format": "{FORMAT}"; `graphparity record` writes one'
        )
    if problem := newer_rule(data):
        raise UsageError(f"{path} {problem}")
    stored = from_data(StoredTrace, data, str(path), ignore_unknown=True)
    if flaw := next(flaws(stored), None):
        raise UsageError(f"{path}: {flaw}")
    if checksum.is_altered(data):
        raise UsageError(f"{path} is damaged: {checksum.ALTERED}; record it again")
    return stored


def _rows(trace: Trace, fed: Ints | None, probe_ids: Ints | None) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {"token": trace.tokens, "fed": fed}
    if not trace.tokens_only:
        columns |= {"logprob": trace.token_logprobs, **{name: getattr(trace, name) for name in _SAME_NAME}}
        columns["probe_ids"] = None if trace.probe_logprobs is None else probe_ids
    lists = {name: column.tolist() for name, column in columns.items() if column is not None}
    return [
        {name: values[row] for name, values in lists.items()}
        | {name: value for name in ("rows", "padded_to") if (value := getattr(path, name))}
        | {
            name: value
            for name, value in zip(("noise", "effects"), store_step(trace, row), strict=True)
            if value
        }
        for row, path in enumerate(trace.paths)
    ]


def _steps(stored: Sequence[StoredStep], tokens_only: bool, noise: Noise | None = None) -> list[Step]:
    return [bare_step(step.token, StepPath()) if tokens_only else _step(step, noise) for step in stored]


def _step(stored: StoredStep, noise: Noise | None) -> Step:
    order = np.argsort(np.negative(stored.top_logprobs), kind="stable")  # best first, however it was written
    columns = {name: getattr(stored, name) for name in _SAME_NAME}
    columns |= {name: np.array(columns[name])[order] for name in ("top_ids", "top_logprobs")}
    columns["probe_logprobs"] = stored.probe_logprobs or None
    probes = len(stored.probe_logprobs or ())
    columns["noise"], columns["effects"] = read_step(stored.noise, stored.effects, noise, probes)
    logprob = math.nan if stored.logprob is None else stored.logprob
    return Step(stored.token, logprob, **columns, path=StepPath(rows=stored.rows, padded_to=stored.padded_to))
