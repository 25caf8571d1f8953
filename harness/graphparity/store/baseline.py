"""The one stored form of a side: a trace file. A golden file is one with its case and its weights' digest.

A baseline that is kept between runs is one too.
"""

import dataclasses
import gzip
import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from graphparity.base.files import write_text
from graphparity.base.inputs import PLAIN
from graphparity.base.schema import from_data, to_data
from graphparity.base.workload import BATCH_SWITCHES, Batch, Request, Workload
from graphparity.completions import bare_step
from graphparity.errors import UsageError
from graphparity.judges.clauses import not_numbers
from graphparity.judges.pairs import incomplete
from graphparity.judges.run import Side
from graphparity.runner import UNKNOWN_VOCABULARY, Facts
from graphparity.stats.fit import made
from graphparity.stats.noise import Measured, RouteNoise, Tolerance, probe_values
from graphparity.store import migrate
from graphparity.store.envelope import (
    GOLDEN_KIND,
    Damaged,
    parse_fields,
    read_fields,
    read_golden_fields,
    require_unaltered,
    sealed_text,
    write_fields,
)
from graphparity.store.fields import (
    DOUBLES,
    FLAGS,
    FORMAT,
    HALVES,
    SHORTS,
    TRACE_SCHEMA,
    Header,
    StoredRequest,
    StoredRoutes,
    StoredStep,
    StoredTrace,
    flaws,
    pack,
    unpack,
)
from graphparity.store.migrate import Vintage
from graphparity.trace import Ints, Routes, Step, Trace
from graphparity.trace import Path as StepPath

_STALE = "a later recording was to replace this trace, and has not finished; record it again"
_DEPTH = 4  # each step gets a line
_SAME_NAME = ("top_ids", "top_logprobs", "probe_logprobs", "vocab_mean", "vocab_nonfinite", "logit_scale")
_OF_THE_RUN = ("tokens_only", "features", "findings", "doubts", "notes")
_FACTS = ("engine", "context", "windows", "spelling", "provenance")
_HEADER = tuple(each.name for each in dataclasses.fields(Header))


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording(Header):
    """One side of a check, run apart from the other."""

    workload: Workload
    trace: Trace  # its evidence is in its features, counts and doubts
    prompts: tuple[str, ...] = ()
    fed: Ints | None = None  # [steps] the token that followed each step, if it was forced
    probe_ids: Ints | None = None  # [steps, probes]
    measured: Measured | None = None  # a reference's own noise
    vintage: Vintage = field(default_factory=Vintage)

    @staticmethod
    def of(side: Side, tolerance: Tolerance | None = None, **header: Any) -> "Recording":
        facts = side.facts
        return Recording(
            **{name: getattr(facts, name) for name in _FACTS},
            **header,
            vocabulary=None if facts.vocabulary == UNKNOWN_VOCABULARY else facts.vocabulary,
            workload=side.workload,
            trace=side.trace,
            prompts=side.prompts,
            measured=tolerance if isinstance(tolerance, Measured) else None,
        )

    def side(self, name: str) -> Side:
        known = {name: getattr(self, name) for name in _FACTS}
        facts = Facts(self.vocabulary or UNKNOWN_VOCABULARY, **known)
        # Its parts were weighed as it was recorded, and a file does not keep them.
        paths = tuple(StepPath(rows=each.rows, padded_to=each.padded_to) for each in self.trace.paths)
        return Side(name, facts, self.workload, replace(self.trace, paths=paths), prompts=self.prompts)


def write_trace(path: str | Path, recording: Recording, decimals: int | None = None) -> None:
    write_fields(path, stored_fields(recording, decimals), _DEPTH)


def retire_trace(path: str | Path) -> None:
    """Give a trace that is about to be replaced a doubt. It stays whole, and `compare` cannot pass on it."""
    # A bad path is refused later, with its cause.
    with suppress(OSError, ValueError, RuntimeError, TypeError, UsageError):
        if Path(path).is_file() and os.access(path, os.W_OK):
            fields = read_fields(path, TRACE_SCHEMA)
            doubts = fields.get("doubts", [])
            if fields.get("format") == FORMAT and "kind" not in fields and _STALE not in doubts:
                write_text(path, json.dumps(fields | {"doubts": [_STALE, *doubts]}) + "\n")


def kept_bytes(recording: Recording) -> bytes:
    """With all that a live baseline has. gzip's checksum shows any damage."""
    return gzip.compress(sealed_text(stored_fields(recording, None, whole=True), 0).encode(), compresslevel=1)


def read_kept(content: bytes) -> Recording:
    return _read("it", parse_fields(gzip.decompress(content).decode(), "it", TRACE_SCHEMA))


def read_trace(path: str | Path) -> Recording:
    try:
        fields = read_fields(path, TRACE_SCHEMA)
        if fields.get("format") != FORMAT and fields.get("kind") != GOLDEN_KIND:
            raise UsageError(
                f'{path} is not a trace: it lacks "format": "{FORMAT}"; `graphparity record` writes one'
            )
        return _read(path, fields)
    except Damaged as error:
        raise UsageError(f"{error}; record it again") from None


def read_golden(path: Path) -> Recording:
    return _read(path, read_golden_fields(path, TRACE_SCHEMA), _golden_flaw)


def _golden_flaw(golden: Recording) -> str | None:
    trace = golden.trace
    ids = np.r_[
        trace.tokens, trace.top_ids.flat, trace.vocab_nonfinite if trace.vocab_nonfinite is not None else 0
    ]
    if ids.min() < 0 or max(trace.tokens.max(), trace.top_ids.max()) >= (
        golden.vocabulary or UNKNOWN_VOCABULARY
    ):
        return "a step has a token id outside the vocabulary"
    if not (golden.measured or golden.case.get("tolerance") in ("fixed", "exact")):
        return "it lacks its noise"
    return incomplete(golden.workload, trace) or (
        "a step holds NaN or infinity" if not_numbers(trace).any() else None
    )


def _read(
    path: str | Path, fields: dict[str, Any], flaw_of: Callable[[Recording], str | None] = lambda _: None
) -> Recording:
    vintage = migrate.vintage_of(fields, path)
    try:
        stored = from_data(StoredTrace, migrate.todays_trace(fields), "trace", ignore_unknown=True)
        if flaw := next(flaws(stored), None) or flaw_of(recording := _recording(stored, vintage)):
            raise UsageError(flaw)
    except UsageError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    require_unaltered(path, fields)  # last, since it cannot say what is wrong
    return recording


def stored_fields(recording: Recording, decimals: int | None = None, whole: bool = False) -> dict[str, Any]:
    trace, measured = recording.trace, recording.measured
    columns: dict[str, Any] = {"token": trace.tokens, "fed": recording.fed}
    if not trace.tokens_only:
        columns |= {"logprob": trace.token_logprobs, **{name: getattr(trace, name) for name in _SAME_NAME}}
        columns["probe_ids"] = None if trace.probe_logprobs is None else recording.probe_ids
    if trace.left_out is not None and trace.left_out.any():
        columns["left_out"] = trace.left_out
    steps = _rows(columns, decimals)
    for step, path in zip(steps, trace.paths, strict=True):
        step |= {name: size for name in ("rows", "padded_to") if (size := getattr(path, name))}
    anchor = _anchor_rows(measured.anchor, trace.top_ids, decimals) if measured else None
    requests = [
        {"batch": index, "prompt": request.prompt}
        | {name: True for name in BATCH_SWITCHES if getattr(batch, name)}
        | ({"arrives": request.arrives} if request.arrives else {})
        | ({"stop_ids": request.stop_ids, "max_steps": request.steps} if request.stop_ids else {})
        | ({"inputs": request.inputs} if request.inputs != PLAIN else {})
        | ({"text": recording.prompts[number]} if recording.prompts else {})
        | {"steps": steps[trace.span(number)]}
        | ({"anchor": anchor[trace.span(number)]} if anchor else {})
        for index, (numbers, batch) in enumerate(recording.workload.numbered())
        for number, request in zip(numbers, batch.requests, strict=True)
    ]
    fields = {"kind": GOLDEN_KIND} if recording.case else {}
    fields |= to_data(
        {"format": FORMAT, "schema": TRACE_SCHEMA, "rule": recording.vintage.rule}
        | {
            name: getattr(recording, name)
            for name in _HEADER
            if recording.case or name not in ("case", "weights")
        }
        | {name: getattr(trace, name) for name in _OF_THE_RUN}
        | {"evidence": trace.counts, "noise": measured and measured.noise}
        | {
            "oracle": measured.oracle_provenance if measured else {},
            "routes": _stored_routes(recording, whole),
        }
        | {"requests": requests, "texts": trace.texts}
    )
    return fields


def _rows(columns: dict[str, Any], decimals: int | None) -> list[dict[str, Any]]:
    kept = {
        name: x if decimals is None or x.dtype.kind != "f" else x.round(decimals)
        for name, x in columns.items()
        if x is not None
    }
    return [
        dict(zip(kept, row, strict=True)) for row in zip(*(x.tolist() for x in kept.values()), strict=True)
    ]


def _anchor_rows(anchor: Trace, probes: Ints, decimals: int | None) -> list[dict[str, Any]]:
    columns = {name: getattr(anchor, name) for name in ("vocab_mean", "logit_scale", "jump", "noise")}
    rows = _rows(
        {"probe_logprobs": probe_values(anchor, np.arange(len(probes)), probes)[0]} | columns, decimals
    )
    for row, effects in zip(rows, () if anchor.effects is None else anchor.effects, strict=False):
        row["effects"] = pack(effects, HALVES)
    return [{name: value for name, value in row.items() if value or name != "jump"} for row in rows]


def _stored_routes(recording: Recording, whole: bool) -> dict[str, Any] | None:
    """A side's routes; a reference's with their near ties, or else not at all."""
    routes, measured = recording.trace.routes, recording.measured
    if routes is None or (measured and not measured.routing):
        return None
    arrays: dict[str, Any] = {"experts": (routes.experts, SHORTS)}
    if measured and measured.routing and measured.anchor.routes:
        arrays["near_ties"] = measured.routing.tied, FLAGS
        if whole:
            arrays |= {
                "leads": (measured.anchor.routes.lead, DOUBLES),
                "lead_noise": (measured.routing.noise, DOUBLES),
            }
    spans = [routes.span(request) for request in range(recording.trace.request_count)]
    packed = {name: [pack(array[span], kind) for span in spans] for name, (array, kind) in arrays.items()}
    return {"layers": routes.experts.shape[1], "per_token": routes.experts.shape[2], "near_ties": []} | packed


def _recording(stored: StoredTrace, vintage: Vintage) -> Recording:
    steps = [step for request in stored.requests for step in request.steps]
    forced = any(step.fed is not None for step in steps)
    trace = Trace.of(
        [[_step(step, stored) for step in request.steps] for request in stored.requests],
        forced=forced,
        counts=stored.evidence,
        texts={int(id_): text for id_, text in stored.texts.items() if id_.isdecimal() and len(id_) < 11},
        **{name: getattr(stored, name) for name in _OF_THE_RUN},
    )
    routes, routing = _routes(stored.routes, stored.requests) if stored.routes else (None, None)
    if stored.noise and routes and not routing:
        raise UsageError("its routes lack their near ties")
    trace = replace(trace, routes=routes)
    return Recording(
        workload=_workload(stored),
        trace=trace,
        prompts=tuple(request.text for request in stored.requests if request.text is not None),
        fed=np.array([step.fed or 0 for step in steps]) if forced else None,
        probe_ids=None if trace.probe_logprobs is None else np.array([step.probe_ids for step in steps]),
        measured=Measured(_anchor(stored, trace), stored.noise, False, stored.oracle, routing)
        if stored.noise
        else None,
        vintage=vintage,
        **{name: getattr(stored, name) for name in _HEADER},
    )


def _workload(stored: StoredTrace) -> Workload:
    batches = []
    for _, group in groupby(stored.requests, lambda request: request.batch):
        own = list(group)
        requests = tuple(
            Request(r.prompt, r.max_steps or len(r.steps), r.stop_ids, r.arrives, inputs=r.inputs)
            for r in own
        )
        batches.append(Batch(requests, **{name: getattr(own[0], name) for name in BATCH_SWITCHES}))
    return Workload(tuple(batches))


def _step(step: StoredStep, stored: StoredTrace) -> Step:
    if stored.tokens_only:
        return bare_step(step.token, StepPath())
    columns = {name: getattr(step, name) for name in _SAME_NAME}
    columns["probe_logprobs"] = step.probe_logprobs or None
    if not stored.noise:  # another engine may list them in any order; an anchor's values follow the file's
        order = np.argsort(np.negative(step.top_logprobs), kind="stable")
        columns |= {name: np.array(columns[name])[order] for name in ("top_ids", "top_logprobs")}
    logprob = math.nan if step.logprob is None else step.logprob
    return Step(
        step.token,
        logprob,
        **columns,
        left_out=step.left_out,
        path=StepPath(rows=step.rows, padded_to=step.padded_to),
    )


def _anchor(stored: StoredTrace, reference: Trace) -> Trace:
    steps = [step for request in stored.requests for step in request.anchor or ()]
    columns: dict[str, Any] = {}
    for name in ("probe_logprobs", "vocab_mean", "logit_scale", "jump"):
        values = [getattr(step, name) for step in steps]
        columns[name] = None if None in values else np.array(values, float)
    if stored.noise and stored.noise.fits:
        if not all(step.effects and 0 < (step.noise or 0) < math.inf for step in steps):
            raise UsageError("a step lacks its own noise or its effects")
        shape = len(made(stored.noise.fits)), reference.top_ids.shape[1]
        effects = [unpack(step.effects or "", HALVES, shape, "a step's effects") for step in steps]
        columns |= {"noise": np.array([step.noise for step in steps]), "effects": np.array(effects, float)}
    return replace(reference, **columns)


def _routes(stored: StoredRoutes, requests: Sequence[StoredRequest]) -> tuple[Routes, RouteNoise | None]:
    positions = [len(request.prompt) + len(request.steps) - 1 for request in requests]

    def read(name: str, kind: str, *shape: int) -> Any:
        if len(texts := getattr(stored, name)) != len(positions) or min(stored.layers, stored.per_token) < 1:
            raise UsageError("its routes are not those of its requests")
        what = f"a request's {name.replace('_', ' ')}"
        each = zip(texts, positions, strict=True)
        return np.concatenate(
            [unpack(text, kind, (count, stored.layers, *shape), what) for text, count in each]
        )

    lead, noise = (read(name, DOUBLES, 2) if stored.leads else None for name in ("leads", "lead_noise"))
    routes = Routes(np.cumsum([0, *positions]), np.sort(read("experts", SHORTS, stored.per_token)), lead)
    return routes, RouteNoise(read("near_ties", FLAGS), noise) if stored.near_ties else None
