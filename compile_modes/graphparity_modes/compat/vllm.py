"""`compare_logprobs(..., engine="vllm")`: the keyword arguments of `LLM`, as a case. Imports no vLLM."""

import pickle
from dataclasses import replace
from typing import Any

from graphparity.base.errors import UsageError
from graphparity.base.mode import Mode
from graphparity.base.schema import from_data
from graphparity_modes.engines.vllm.part import Vllm

_OWN_KEYS = ("env", "reference_env", "waive_evidence", "force", "candidate_only", "baseline", "proof")
_ONE_BATCH = 4096  # as in a hand-written helper, every prompt goes to one call


def translate_runner_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    models = [kwargs.pop(key) for key in ("model", "model_name") if key in kwargs]
    if len(models) != 1:
        raise UsageError("runner_kwargs needs exactly one of 'model' and 'model_name'")
    timeout = kwargs.pop("timeout", None)
    own = {key: kwargs.pop(key) for key in _OWN_KEYS if key in kwargs}
    for key, value in kwargs.items():
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, TypeError, AttributeError):
            raise UsageError(
                f"{key} cannot be sent to vLLM's process; define it at the top level of a module"
            ) from None
    baseline = own.pop("baseline", None) or {}  # like the keys, it may hold vLLM's own objects
    if not isinstance(baseline, dict):
        raise UsageError('baseline takes the keys to set in the reference, such as {"enforce_eager": False}')
    # vLLM's own default, which the case's float32 must not replace.
    fast = from_data(Vllm, {**own, "options": {"dtype": "auto", **kwargs}}, "runner_kwargs")
    fast = replace(fast, baseline=baseline)
    if (reference := fast.own_reference()) == Mode((fast,)):
        raise UsageError(
            "enforce_eager=True leaves no fast path, so eager would be compared with itself; "
            'name the keys that the baseline must not get, as candidate_only=["key"]'
        )
    return {
        "model": models[0],
        "modes": [Mode((fast,))],
        "reference": reference,
        "batch_size": _ONE_BATCH,
        "timeout": timeout,
    }
