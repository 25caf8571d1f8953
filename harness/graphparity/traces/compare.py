"""The verdict on two trace files. It needs numpy alone."""

from dataclasses import replace

import numpy as np

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.check import Check, Verdict
from graphparity.base.completions import TOKENS_ONLY
from graphparity.base.errors import UsageError
from graphparity.base.mode import canonical
from graphparity.base.result import Result
from graphparity.base.trace import Trace
from graphparity.flow.baseline import StoredBaseline
from graphparity.flow.judge import judge
from graphparity.flow.preflight import require_one_vocabulary, require_same_prompts
from graphparity.rule.align import align
from graphparity.rule.evidence import Waiver
from graphparity.rule.tolerance import fixed_tolerance
from graphparity.traces.file import Recording

_TOKENS_ONLY = "the candidate has no log-probabilities, so only tokens were compared"
_HOW_TO_WAIVE = "if you know that it did, add --waive-evidence"


def compare_recordings(reference: Recording, candidate: Recording, options: Case) -> Result:
    """Judge two recordings. `options` gives the fixed tolerance, if any, and `strict_prefill`."""
    if not fixed_tolerance(options):
        _require_same_rounding(reference, candidate)
    ours, theirs = reference.side("the reference"), candidate.side("the candidate")
    require_one_vocabulary(ours.facts, theirs.facts)
    require_same_prompts(ours.workload, theirs.workload)
    _require_fed_by(reference, candidate)
    if reference.engine == candidate.engine == registry.IN_PROCESS_ENGINE:  # it lists all that it used
        used = {canonical(name): value for name, value in reference.trace.features.items()}
        features = {name: used.get(canonical(name), False) for name in candidate.trace.features}
        features = reference.trace.features | features
        ours = replace(ours, trace=replace(ours.trace, features=features))
    trace = _with_true_probes(reference, candidate)
    if trace.tokens_only and TOKENS_ONLY not in trace.notes:  # another engine wrote it
        trace = replace(trace, notes=(*trace.notes, _TOKENS_ONLY))
    if reference.model and candidate.model and reference.model != candidate.model:
        other = f"the traces name different models: {reference.model} and {candidate.model}"
        trace = replace(trace, notes=(other, *trace.notes))
    check = judge(
        Check(candidate.model, candidate.mode, candidate.dtype, Verdict.UNVERIFIED, engine=candidate.engine),
        StoredBaseline(ours, reference.measured, options),
        replace(theirs, trace=trace, waiver=Waiver(candidate.waive_evidence, _HOW_TO_WAIVE)),
    )
    return Result((replace(check, provenance={**check.provenance, "reference": reference.provenance}),))


def _require_same_rounding(reference: Recording, candidate: Recording) -> None:
    for what in ("engine", "dtype"):
        if (ours := getattr(reference, what)) != (theirs := getattr(candidate, what)):
            raise UsageError(
                f"the traces differ in {what} ({ours or 'unknown'} and {theirs or 'unknown'}), "
                "so the tolerance is yours to choose; give --atol"
            )


def _require_fed_by(reference: Recording, candidate: Recording) -> None:
    if reference.trace.forced:
        raise UsageError("the reference was forced by another trace; name first the one that ran free")
    if candidate.fed is None:
        return
    for number in range(reference.trace.request_count):
        fed = candidate.fed[candidate.trace.span(number)][:-1]  # the last token is never fed
        expected = reference.trace.tokens[reference.trace.span(number)]
        if not np.array_equal(fed[: len(expected)], expected[: len(fed)]):
            raise UsageError(
                f"request {number} was fed other tokens than this reference's; record it with --guide"
            )


def _with_true_probes(reference: Recording, candidate: Recording) -> Trace:
    """The candidate's trace, less its probes unless they are this reference's: they pair by position."""
    pairs, asked = align(reference.trace, candidate.trace), candidate.probe_ids
    ours = reference.trace.top_ids[pairs.reference_rows]
    true = asked is not None and np.array_equal(asked[pairs.candidate_rows], ours)
    return candidate.trace if true else replace(candidate.trace, probe_logprobs=None)
