"""Does the fast path still compute the same model?

Names load on first use, so that pytest's start-up pays for none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphparity.base import __version__ as __version__

if TYPE_CHECKING:
    from graphparity.case import LLMTestCase as LLMTestCase
    from graphparity.checks.api import check as check
    from graphparity.checks.api import check_workload as check_workload
    from graphparity.checks.hand_written import compare_logprobs as compare_logprobs
    from graphparity.checks.hand_written import compare_outputs as compare_outputs
    from graphparity.checks.invariance import check_invariance as check_invariance
    from graphparity.checks.port_trace import record_port as record_port
    from graphparity.checks.rollouts import score as score
    from graphparity.checks.scorers import compare_scorers as compare_scorers
    from graphparity.errors import ParityError as ParityError
    from graphparity.errors import UsageError as UsageError
    from graphparity.ops.api import assert_op as assert_op
    from graphparity.ops.api import check_op as check_op
    from graphparity.results.check import Verdict as Verdict
    from graphparity.results.result import Result as Result
    from graphparity.workloads.text import LONG_PROMPTS as LONG_PROMPTS
    from graphparity.workloads.text import SHORT_PROMPTS as SHORT_PROMPTS

_HOMES = {
    "LLMTestCase": "case",
    "LONG_PROMPTS": "workloads.text",
    "ParityError": "errors",
    "Result": "results.result",
    "SHORT_PROMPTS": "workloads.text",
    "UsageError": "errors",
    "Verdict": "results.check",
    "assert_op": "ops.api",
    "check": "checks.api",
    "check_invariance": "checks.invariance",
    "check_op": "ops.api",
    "check_workload": "checks.api",
    "compare_logprobs": "checks.hand_written",
    "compare_outputs": "checks.hand_written",
    "compare_scorers": "checks.scorers",
    "record_port": "checks.port_trace",
    "score": "checks.rollouts",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphparity' has no attribute {name!r}")
    return getattr(import_module(f"graphparity.{_HOMES[name]}"), name)
