"""Does the fast path still compute the same model?

Names load on first use, so that pytest's start-up pays for none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphparity.api import check as check
    from graphparity.case import LLMTestCase as LLMTestCase
    from graphparity.errors import ParityError as ParityError
    from graphparity.errors import UsageError as UsageError
    from graphparity.explain.reproduction import check_workload as check_workload
    from graphparity.ops.api import assert_op as assert_op
    from graphparity.ops.api import check_op as check_op
    from graphparity.request_outputs import compare_outputs as compare_outputs
    from graphparity.result import Result as Result
    from graphparity.result import Verdict as Verdict
    from graphparity.runner_kwargs import compare_logprobs as compare_logprobs
    from graphparity.scorers.compare import compare_scorers as compare_scorers
    from graphparity.workloads.text import LONG_PROMPTS as LONG_PROMPTS
    from graphparity.workloads.text import SHORT_PROMPTS as SHORT_PROMPTS

__version__ = "0.1.0"

_HOMES = {
    "LLMTestCase": "case",
    "LONG_PROMPTS": "workloads.text",
    "ParityError": "errors",
    "Result": "result",
    "SHORT_PROMPTS": "workloads.text",
    "UsageError": "errors",
    "Verdict": "result",
    "assert_op": "ops.api",
    "check": "api",
    "check_op": "ops.api",
    "check_workload": "explain.reproduction",
    "compare_logprobs": "runner_kwargs",
    "compare_outputs": "request_outputs",
    "compare_scorers": "scorers.compare",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphparity' has no attribute {name!r}")
    return getattr(import_module(f"graphparity.{_HOMES[name]}"), name)
