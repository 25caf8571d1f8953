"""Writes a trace from any function that gives logits. It needs numpy alone, so it runs where a port does."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from graphparity.base import registry
from graphparity.base.precisions import canonical_precision
from graphparity.errors import UsageError
from graphparity.flow.side import require_abilities
from graphparity.store.baseline import Recording, read_trace, retire_trace, write_trace
from graphparity.trace import RULED_OUT, Ints, Step, Trace


def record_port(
    logits: Callable[[list[int]], Any],
    guide: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    engine: str = registry.PORT,
    precision: str | None = None,
) -> None:
    """Run the workload of the trace file `guide`, and write the trace that `graphparity compare` takes.

    `logits` takes token ids, and gives an array of [tokens, vocabulary]. `precision` is what it computes in,
    by default the guide's dtype.
    """
    if os.path.realpath(guide) == os.path.realpath(out):
        raise UsageError("out would overwrite the guide; name another file")
    retire_trace(os.fspath(out))
    reference = read_trace(os.fspath(guide))
    if reference.trace.forced or reference.workload.updates_weights:
        raise UsageError(f"{guide} was itself forced, or updates its weights; record it plainly")
    require_abilities("a function of token ids", reference.workload, ())
    declared, fed, requests = canonical_precision(precision) if precision else "", reference.trace.guide(), []
    for number, request in enumerate(reference.workload.requests):
        tokens = [*request.prompt, *fed.tokens_of(number)[:-1]]
        answer = logits(tokens)
        rows = np.asarray(answer[0] if isinstance(answer, tuple) else answer)
        rows = rows[0] if rows.ndim == 3 and len(rows) == 1 else rows
        if rows.ndim != 2 or len(rows) != len(tokens) or rows.shape[1] < (reference.vocabulary or 0):
            raise UsageError(
                f"the port gave logits of shape {list(rows.shape)} for {len(tokens)} tokens; give each a row"
            )
        own = rows[len(request.prompt) - 1 :, : reference.vocabulary]
        requests.append(list(map(_step, own, fed.probes[reference.trace.span(number)])))
    recording = Recording(
        engine=engine,
        model=reference.model,
        mode=engine,
        dtype=reference.dtype,
        precision=declared,
        vocabulary=reference.vocabulary,
        workload=reference.workload,
        trace=Trace.of(requests, forced=True, features={engine: True}),
        fed=fed.tokens,
        probe_ids=fed.probes,
    )
    write_trace(os.fspath(out), recording)


def _step(logits: Any, probes: Ints) -> Step:
    wide = logits.astype(np.float64)
    logprobs = wide - np.logaddexp.reduce(wide)
    logprobs[logprobs < RULED_OUT] = -np.inf
    top, finite = np.argsort(-logprobs, kind="stable")[: len(probes)], np.isfinite(logprobs)
    mean = float(logprobs[finite].mean()) if finite.any() else np.nan
    return Step(
        int(top[0]), logprobs[top[0]], top, logprobs[top], logprobs[probes], mean, int((~finite).sum())
    )
