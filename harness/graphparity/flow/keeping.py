"""Runs a reference, or reuses one that an earlier check kept, which must never change a verdict.

So its key holds all that can change it, and it counts only once the loaded model has given its bits again.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from graphparity.base import registry
from graphparity.base.schema import digest_of, to_data
from graphparity.base.words import Progress
from graphparity.base.workload import Batch, Workload
from graphparity.case import Case
from graphparity.errors import CouldNotRun, UsageError
from graphparity.flow.memo import reference_key
from graphparity.flow.own_code import may_keep_reference
from graphparity.flow.side import Plan, run_side
from graphparity.judges.comparison import unfit_reference
from graphparity.judges.evidence import reference_doubts
from graphparity.judges.run import Side
from graphparity.runner import Facts, RunSpec
from graphparity.stats.noise import Measured
from graphparity.store import shelf
from graphparity.store.baseline import Recording
from graphparity.trace import Guide, Trace
from graphparity.workers.worker import worker_for
from graphparity.workloads.build import Encode

_TRIED_STEPS = 4
# How the variables begin that choose kernels, threads or precision.
_NUMERIC = (
    *("OMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_", "OPENBLAS_", "LD_", "TORCH", "PYTORCH_"),
    *("CUDA", "CUBLAS", "CUDNN", "NVIDIA_", "HIP", "ROCM", "TRITON_"),
)
_PLACES = ("_DIR", "_VISIBLE_DEVICES")

_fingerprint: Callable[[Case], dict[str, Any] | None] = registry.FINGERPRINT


class Keeper:
    """One baseline's reference and tolerance."""

    def __init__(self, case: Case, progress: Progress) -> None:
        self._case, self._progress = case, progress
        self._spec = RunSpec(case, case.reference, role="reference")

    def reference(self, plan: Plan) -> Side:
        # Golden answers need the whole run.
        if not (shelf.capacity() and may_keep_reference(self._case)) or self._case.golden_answers:
            return run_side(self._spec, plan, self._progress)
        found: dict[str, Any] = {}

        def look_first(facts: Facts, encode: Encode) -> tuple[Workload, Guide | None]:
            workload, guide = plan(facts, encode)
            key = self._key(facts, workload)
            found.update(workload=workload, key=key, kept=key and shelf.take(key))
            return (_short_batch(workload)[0], None) if found["kept"] else (workload, guide)

        side = run_side(self._spec, look_first, self._progress)
        if kept := found["kept"]:
            if _same_bits(side.trace, kept.trace, _short_batch(found["workload"])[1]):
                own = {"trace": kept.trace, "prompts": kept.prompts, "kept_noise": kept.measured}
                return replace(side, workload=kept.workload, **own, key=found["key"], reused=True)
            side = run_side(self._spec, plan, self._progress)
        # A file holds no paths, so only a reference whose evidence is beyond doubt is kept.
        rows = np.arange(len(side.trace.tokens))
        if (
            not found["key"]
            or unfit_reference(side.workload, side.trace)
            or reference_doubts(side.mode, side.trace, rows)
        ):
            return side
        shelf.put(Recording.of(side, name=found["key"]))
        return replace(side, key=found["key"])

    def tolerance(self, reference: Side, measure: Callable[[], Measured]) -> Measured:
        if reference.kept_noise:
            return replace(reference.kept_noise, strict_prefill=self._case.strict_prefill)
        measured = measure()
        # Otherwise the oracle failed, and may run next time.
        if reference.key and (measured.oracle_provenance or reference.facts.variants):
            shelf.put(Recording.of(reference, measured, name=reference.key))
        return measured

    def _key(self, facts: Facts, workload: Workload) -> str | None:
        """Asked once the model has loaded, so that its files are on this machine."""
        try:
            with worker_for(self._case, "the model's fingerprint") as worker:
                fingerprint = worker.call(_fingerprint, self._case)
        except (CouldNotRun, UsageError):
            return None
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_NUMERIC) and not name.endswith(_PLACES)
        }
        provenance = {name: value for name, value in facts.provenance.items() if name != "log"}
        steady = replace(facts, free_memory=None, provenance=provenance)
        parts = [reference_key(self._case), to_data(workload), to_data(steady), variables, fingerprint]
        return digest_of(parts) if fingerprint else None


def _short_batch(workload: Workload) -> tuple[Workload, range]:
    """The first steps of a cheap batch that has a real prefill, and its requests' numbers."""
    numbers, batch = min(
        workload.numbered(),
        key=lambda each: (
            any(r.inputs.conversation for r in each[1].requests),
            each[1].updated,
            each[1].scored,
            each[1].width == 1,
            each[1].prefill_tokens,
        ),
    )
    requests = tuple(replace(each, steps=min(each.steps, _TRIED_STEPS)) for each in batch.requests)
    return Workload((Batch(requests, scored=batch.scored, updated=batch.updated),)), numbers


def _same_bits(again: Trace, kept: Trace, numbers: range) -> bool:
    counts = np.minimum(np.diff(kept.offsets)[numbers], _TRIED_STEPS)
    rows = np.concatenate(
        [kept.offsets[number] + np.arange(n) for number, n in zip(numbers, counts, strict=True)]
    )
    columns = ("tokens", "top_ids", "top_logprobs")
    return all(np.array_equal(getattr(again, name), getattr(kept, name)[rows]) for name in columns)
