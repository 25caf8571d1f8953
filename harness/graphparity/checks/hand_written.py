"""The helpers that engine teams write by hand today, on top of the flow. Imports no engine and no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphparity.base import registry
from graphparity.base.dotted import resolve
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.checks.cases import run_case
from graphparity.checks.greedy import compared, judged
from graphparity.completions import Completion, is_placeholder, trace_of
from graphparity.errors import CouldNotRun, UsageError, unknown
from graphparity.flow.baseline import StoredBaseline
from graphparity.judges.run import Side, Waiver
from graphparity.results.check import OpenCheck
from graphparity.results.result import Result
from graphparity.runner import UNKNOWN_VOCABULARY, Facts
from graphparity.stats.constants import DEFAULT_ATOL, HAND_WRITTEN_STEPS
from graphparity.trace import Path

_FACTS = Facts(UNKNOWN_VOCABULARY, context=0, engine="vllm")
_HOW_TO_WAIVE = 'outputs hold none: pass waive_evidence=True, or use compare_logprobs(..., engine="vllm")'


def compare_logprobs(
    runner_kwargs: Mapping[str, Any],
    prompts: Sequence[str | Sequence[int]],
    atol: float = DEFAULT_ATOL,
    decode_atol: float | None = None,
    engine: str = registry.IN_PROCESS_ENGINE,
    *,
    candidate_only: Sequence[str] | None = None,
    baseline: Mapping[str, Any] | None = None,
    proof: str | None = None,
    waive_evidence: bool | None = None,
) -> Result:
    """Assert that the fast path chosen by `runner_kwargs` agrees with the same model run eagerly.

    Three greedy tokens (32 under speculation), the top 20, and a fixed tolerance. Raises ParityError, an
    AssertionError, unless the verdict is `pass`. The last four arguments are those of `vllm(...)`.
    """
    __tracebackhide__ = True
    if engine not in registry.KWARGS_TRANSLATORS:
        raise unknown("engine", engine, registry.KWARGS_TRANSLATORS)
    own = {
        "candidate_only": candidate_only,
        "baseline": baseline,
        "proof": proof,
        "waive_evidence": waive_evidence,
    }
    keys = {**runner_kwargs, **{name: value for name, value in own.items() if value is not None}}
    try:
        options = resolve(registry.KWARGS_TRANSLATORS[engine])(keys)
        # Three tokens leave room for one proposal at most, which would prove nothing of speculation.
        steps = None if any(mode.traits.draft_length for mode in options["modes"]) else HAND_WRITTEN_STEPS
        rule = {"steps": steps, "atol": atol, "decode_atol": decode_atol, "twin": False}
        result = run_case(Case.build(**options, **rule, prompts=prompts))
    except UsageError as error:
        raise UsageError(f"{error} (engine: {engine})") from None
    return result.assert_ok()


def compare_outputs(
    reference: Sequence[Any],
    candidate: Sequence[Any],
    atol: float = DEFAULT_ATOL,
    decode_atol: float | None = None,
    *,
    waive_evidence: bool = False,
) -> Result:
    """Assert that two lists of `RequestOutput`s, greedy and with `logprobs`, agree by the fixed rule.

    Outputs cannot show that a fast path made them, so agreement is `unverified` unless evidence is
    waived. Raises ParityError, an AssertionError, unless the verdict is `pass`.
    """
    __tracebackhide__ = True
    options = Case.build(
        model="outputs", modes=[], atol=DEFAULT_ATOL if atol is None else atol, decode_atol=decode_atol
    )
    ours, theirs = _side(reference, "reference"), _side(candidate, "candidate")
    if any(one is other for one, other in zip(reference, candidate, strict=False)):
        raise UsageError("both sides hold the same output, which proves nothing; pass the fast run's as well")
    theirs = replace(theirs, waiver=Waiver(waive_evidence, _HOW_TO_WAIVE))
    run = compared(None, StoredBaseline(ours, None, options), theirs)
    return Result((judged(OpenCheck("", "vLLM outputs", "", engine=_FACTS.engine), run).close(),)).assert_ok()


def read_output(output: Any) -> Completion:
    (only,) = output.outputs
    tops = [{id_: entry.logprob for id_, entry in (step or {}).items()} for step in only.logprobs or ()]
    return Completion(list(only.token_ids), tops)


def _side(outputs: Sequence[Any], side: str) -> Side:
    try:
        completions = [read_output(output) for output in outputs]
        prompts = [tuple(outputs[number].prompt_token_ids) for number in range(len(completions))]
    except (AttributeError, TypeError, ValueError):
        raise UsageError(f"the {side} must be a list of RequestOutputs, each with one completion") from None
    steps = [pair for each in completions for pair in zip(each.tokens, each.tops, strict=False)]
    if not (widths := [len(top) for token, top in steps if top and not is_placeholder(token, top)]):
        raise UsageError(f"the {side} holds no log-probabilities; generate with SamplingParams(logprobs=20)")
    # Nothing here says whether the engine speculated, except its placeholders. One entry alone may be true.
    speculates = any(is_placeholder(token, top) for token, top in steps)
    if speculates and max(widths) == 1:
        raise UsageError(f"the {side} lists one token a step; generate with SamplingParams(logprobs=20)")
    try:
        trace = trace_of(completions, min(widths), speculates, Path())
    except CouldNotRun as lack:
        raise UsageError(f"in the {side}, {lack}") from None
    requests = tuple(
        Request(prompt, len(each.tokens)) for prompt, each in zip(prompts, completions, strict=True)
    )
    texts = {
        id_: text
        for output in outputs
        for step in output.outputs[0].logprobs or ()
        for id_, entry in (step or {}).items()
        if (text := getattr(entry, "decoded_token", None))
    }
    return Side(f"the {side}", _FACTS, Workload((Batch(requests),)), replace(trace, texts=texts))
