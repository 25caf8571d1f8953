"""`compare_logprobs`: the helper that engine teams have today, on top of the flow."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphparity.base import registry
from graphparity.base.case import Case
from graphparity.base.dotted import resolve
from graphparity.base.errors import UsageError, unknown
from graphparity.base.result import Result
from graphparity.flow.run import run_case
from graphparity.rule.tolerance import DEFAULT_ATOL, HAND_WRITTEN_STEPS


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
