"""Feeds the reference's tokens to vLLM's model runner V1. It loads inside vLLM's workers.

It is passed by name and is never an entry point: one that is merely installed turns runner V2 off.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

ARGUMENT = "graphparity_forced"


class Forcing(AdapterLogitsProcessor):  # type: ignore[misc]
    """A logits processor that forces tokens. vLLM takes log-probabilities before it, so they stay raw."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        forced = (params.extra_args or {}).get(ARGUMENT)
        return partial(_force, forced) if forced else None


def _force(forced: Sequence[int], emitted: Sequence[int], logits: Any) -> Any:
    if len(emitted) < len(forced):
        logits.fill_(float("-inf"))
        logits[forced[len(emitted)]] = 0.0
    return logits
