"""The keyword arguments that `LLM` gets: the user's, and the few that forcing and evidence need."""

import copy
import dataclasses
import inspect
import os
from enum import Enum
from importlib import import_module
from typing import Any

from graphparity.base.case import Case
from graphparity.base.errors import first_line, unknown
from graphparity_modes.engines.vllm import probe
from graphparity_modes.engines.vllm.part import Vllm

_DEFAULT_MAX_LOGPROBS = 20
_FORCING = "graphparity_modes.engines.vllm.forcing"


class Feeding(Enum):
    """How tokens are forced. Each of vLLM's two model runners allows one way."""

    PROCESSOR = "a logits processor"
    REPLAY = "trace replay"


def llm_arguments(vllm: Any, part: Vllm, case: Case) -> dict[str, Any]:
    arguments: dict[str, Any] = {"model": case.model, "dtype": case.dtype}
    for key in ("trust_remote_code", "quantization"):
        if getattr(case, key):
            arguments[key] = getattr(case, key)
    if case.top_k > _DEFAULT_MAX_LOGPROBS:
        arguments["max_logprobs"] = case.top_k
    arguments |= part.options
    if known := _engine_fields(vllm):
        known += inspect.signature(vllm.LLM).parameters
        for key in arguments.keys() - known:
            raise unknown("vLLM key", key, known)
    if part.speculates:
        arguments["disable_log_stats"] = False  # vLLM counts drafts only with its stats on
    if theirs := arguments.get("worker_extension_cls"):
        os.environ[probe.THEIRS] = theirs
    return arguments | {"worker_extension_cls": f"{probe.__name__}.{'ProbeAndTheirs' if theirs else 'Probe'}"}


def choose_feeding(vllm: Any, arguments: dict[str, Any]) -> tuple[Feeding | None, dict[str, Any]]:
    """Choose how to force tokens by vLLM's model runner: a processor would silently turn V2 into V1."""
    fields = _engine_fields(vllm)
    try:
        trial = copy.deepcopy({key: value for key, value in arguments.items() if key in fields})
        config = vllm.EngineArgs(**{k: v for k, v in trial.items() if v is not None}).create_engine_config()
        replays = "enable_trace_replay" in fields
        # A vLLM that has trace replay and no such attribute has runner V2 alone.
        if getattr(
            config, "use_v2_model_runner", replays or os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"
        ):
            return (Feeding.REPLAY, {"enable_trace_replay": True}) if replays else (None, {})
        import_module(_FORCING)
    except Exception as error:  # a free run is still a check, and the start itself reports a wrong key
        print(f"graphparity cannot force this vLLM: {first_line(error)}")
        return None, {}
    theirs = arguments.get("logits_processors") or ()
    return Feeding.PROCESSOR, {"logits_processors": [*theirs, f"{_FORCING}:Forcing"]}


def _engine_fields(vllm: Any) -> list[str]:
    return (
        [field.name for field in dataclasses.fields(vllm.EngineArgs)] if hasattr(vllm, "EngineArgs") else []
    )
