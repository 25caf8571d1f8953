"""Does the fast path still compute the same model?

Names load on first use, so that pytest's start-up pays for none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphparity.base import __version__ as __version__

if TYPE_CHECKING:
    from graphparity.base.case import LLMTestCase as LLMTestCase
    from graphparity.base.check import Verdict as Verdict
    from graphparity.base.errors import UsageError as UsageError
    from graphparity.base.result import ParityError as ParityError
    from graphparity.base.result import Result as Result
    from graphparity.compat.request_outputs import compare_outputs as compare_outputs
    from graphparity.compat.runner_kwargs import compare_logprobs as compare_logprobs
    from graphparity.flow.api import check as check
    from graphparity.flow.api import check_workload as check_workload
    from graphparity.invariance.run import check_invariance as check_invariance
    from graphparity.ops.api import assert_op as assert_op
    from graphparity.ops.api import check_op as check_op
    from graphparity.rollouts.score import score as score
    from graphparity.scorers.compare import compare_scorers as compare_scorers
    from graphparity.workloads.text import LONG_PROMPTS as LONG_PROMPTS
    from graphparity.workloads.text import SHORT_PROMPTS as SHORT_PROMPTS

_HOMES = {
    "LLMTestCase": "base.case",
    "LONG_PROMPTS": "workloads.text",
    "ParityError": "base.result",
    "Result": "base.result",
    "SHORT_PROMPTS": "workloads.text",
    "UsageError": "base.errors",
    "Verdict": "base.result",
    "assert_op": "ops.api",
    "check": "flow.api",
    "check_invariance": "invariance.run",
    "check_op": "ops.api",
    "check_workload": "flow.api",
    "compare_logprobs": "compat.runner_kwargs",
    "compare_outputs": "compat.request_outputs",
    "compare_scorers": "scorers.compare",
    "score": "rollouts.score",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphparity' has no attribute {name!r}")
    return getattr(import_module(f"graphparity.{_HOMES[name]}"), name)
