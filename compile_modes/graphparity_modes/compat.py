"""A serving engine's keyword arguments, as the options of a case that mean the same. Imports no torch."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from graphparity.base.schema import from_data
from graphparity.errors import UsageError, unknown
from graphparity.mode import Mode, Part, Stage, parse_mode
from graphparity_modes.compile.part import Compile
from graphparity_modes.engines.vllm.part import Vllm
from graphparity_modes.graph.part import Graph
from graphparity_modes.parallel.part import TensorParallel
from graphparity_modes.speculation.part import Draft, Ngram

_CASE_KEYS = {
    "model": "model",
    "model_name": "model",
    "dtype": "dtype",
    "device": "device",
    "quantization": "quantization",
    "seed": "seed",
    "trust_remote_code": "trust_remote_code",
    "max_num_seqs": "batch_size",
    "timeout": "timeout",
}
_FAST_KEYS = (
    "mode",
    "compilation_config",
    "cudagraph_capture_sizes",
    "tensor_parallel_size",
    "speculative_config",
    "additional_config",
)
_ENGINE_KEYS = [
    "async_scheduling",
    "baseline",
    "block_size",
    "candidate_only",
    "cpu_offload_gb",
    "data_parallel_size",
    "disable_custom_all_reduce",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_lora",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "load_format",
    "max_model_len",
    "max_num_batched_tokens",
    "pipeline_parallel_size",
    "proof",
    "swap_space",
    "waive_evidence",
]

_COMPILE_MODES = ("NONE", "STOCK_TORCH_COMPILE", "DYNAMO_TRACE_ONCE", "VLLM_COMPILE")
_COMPILATION_KEYS = (
    "mode",
    "level",
    "backend",
    "inductor_compile_config",
    "cudagraph_mode",
    "cudagraph_capture_sizes",
)
_NGRAM_NAMES = ("ngram", "[ngram]")
_NGRAM_KEYS = {
    "num_speculative_tokens": "k",
    "prompt_lookup_max": "lookup",
    "prompt_lookup_min": "lookup_min",
}
_DRAFT_KEYS = {"model": "model", "num_speculative_tokens": "k", "draft_tensor_parallel_size": "tp"}

_OWN_KEYS = ("env", "reference_env", "waive_evidence", "force", "candidate_only", "baseline", "proof")
_ONE_BATCH = 4096  # as in a hand-written helper, every prompt goes to one call


def in_process_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Translate the kwargs into a case's options. Fast-path keys never reach the reference."""
    for key in kwargs:
        if key in _ENGINE_KEYS:
            raise _engine_only(key)
        if key not in (*_CASE_KEYS, *_FAST_KEYS, "enforce_eager"):
            error = unknown("runner_kwargs key", key, [*_CASE_KEYS, *_FAST_KEYS, "enforce_eager"])
            raise UsageError(f'{error} (if it is a key of vLLM, add engine="vllm")')
    if ("model" in kwargs) == ("model_name" in kwargs):
        raise UsageError("runner_kwargs needs exactly one of 'model' and 'model_name'")
    parts = [*parse_mode(kwargs.get("mode") or Mode()).parts, *_engine_parts(kwargs), *_stacked_parts(kwargs)]
    for part in parts if kwargs.get("enforce_eager") else ():
        if part.stage in (Stage.STEP, Stage.CAPTURE):
            raise UsageError(f"enforce_eager turns off {part.name}, which was chosen too; remove one")
        if part.stage is Stage.ENGINE:
            raise UsageError(f"enforce_eager cannot reach {part.name}; set it in the engine's own options")
    if not parts:
        raise UsageError(
            "no fast path was chosen, so eager would be compared with itself; add a mode, "
            "compilation_config, cudagraph_capture_sizes, tensor_parallel_size or speculative_config"
        )
    options = {_CASE_KEYS[key]: value for key, value in kwargs.items() if key in _CASE_KEYS}
    return {**options, "modes": [Mode(tuple(parts))]}


def _engine_parts(kwargs: Mapping[str, Any]) -> list[Part]:
    if additional := kwargs.get("additional_config"):
        raise _engine_only(f"additional_config {additional!r}")
    given = kwargs.get("compilation_config")
    config = {"mode": given} if isinstance(given, int) else given or {}
    if not isinstance(config, Mapping):
        raise UsageError("compilation_config must be a dict or a level from 0 to 3")
    for key in config:
        if key not in _COMPILATION_KEYS:
            raise unknown("compilation_config key", key, _COMPILATION_KEYS)
    sizes = [
        s
        for s in (kwargs.get("cudagraph_capture_sizes"), config.get("cudagraph_capture_sizes"))
        if s is not None
    ]
    if len(sizes) == 2 and sizes[0] != sizes[1]:
        raise UsageError("cudagraph_capture_sizes is given twice, with different sizes; keep one")
    parts: list[Part] = []
    compiling = {
        "backend": config.get("backend") or "inductor",
        "options": config.get("inductor_compile_config") or {},
    }
    level = config.get("mode", config.get("level"))
    # As in vLLM, a compilation_config compiles unless its mode says otherwise.
    if given is not None and (level is None or _choice("mode", level, _COMPILE_MODES) != "NONE"):
        parts.append(from_data(Compile, compiling, "compilation_config"))
    if _captures(config.get("cudagraph_mode"), bool(sizes)):
        parts.append(from_data(Graph, {"sizes": sizes[0] if sizes else None}, "cudagraph_capture"))
    return parts


def _stacked_parts(kwargs: Mapping[str, Any]) -> Iterator[Part]:
    if (size := kwargs.get("tensor_parallel_size")) is not None:
        if type(size) is not int or size < 1:
            raise UsageError(f"tensor_parallel_size must be a whole number, 1 or more, not {size!r}")
        if size > 1:
            yield TensorParallel(size)
    if (config := kwargs.get("speculative_config")) is not None:
        yield speculative_part(config)


def _captures(graph_mode: Any, has_sizes: bool) -> bool:
    if graph_mode is None:
        return has_sizes
    name = _choice(
        "cudagraph_mode", graph_mode, ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
    )
    if "PIECEWISE" in name:
        raise _engine_only(f"cudagraph_mode {name}")
    return name != "NONE"


def _choice(key: str, value: Any, names: tuple[str, ...]) -> str:
    """The name of an enum setting, which vLLM takes as a member, a name or a number."""
    if type(value) is int and 0 <= value < len(names):
        return names[value]
    name = str(getattr(value, "name", value)).upper()
    if name not in names:
        raise unknown(f"compilation_config {key}", value, names)
    return name


def _engine_only(what: str) -> UsageError:
    return UsageError(f'only a serving engine can honour {what}; to test the engine, add engine="vllm"')


def speculative_part(config: Any) -> Part:
    if not isinstance(config, Mapping):
        raise UsageError('speculative_config must be a dict, such as {"method": "ngram"}')
    given = {key: value for key, value in config.items() if value is not None}
    known = ["method", *(_NGRAM_KEYS | _DRAFT_KEYS)]
    for key in given:
        if key not in known:
            raise unknown("speculative_config key", key, known)
    method = given.pop("method", "ngram" if given.get("model") in _NGRAM_NAMES else "draft_model")
    if method == "draft_model":
        if "model" not in given:
            raise UsageError('speculative_config needs a draft "model", or "method": "ngram"; add one')
        return _build(Draft, given, _DRAFT_KEYS)
    if method not in _NGRAM_NAMES:
        raise UsageError(
            f"only a serving engine has the speculative method {method!r}; "
            'add engine="vllm", or use ngram or draft_model'
        )
    if given.get("model") in _NGRAM_NAMES:
        del given["model"]
    given.pop("draft_tensor_parallel_size", None)  # servers take it too, though a lookup has no weights
    if "prompt_lookup_min" in given:
        given.setdefault("prompt_lookup_max", given["prompt_lookup_min"])
    return _build(Ngram, given, _NGRAM_KEYS)


def _build(kind: type[Part], given: dict[str, Any], names: dict[str, str]) -> Part:
    for key in given:
        if key not in names:
            raise UsageError(
                f"{key} means nothing to {kind.name} speculation, and is never ignored; remove it"
            )
        if key != "model" and type(given[key]) is not int:
            raise UsageError(f"{key} must be a whole number, not {given[key]!r}")
    return from_data(kind, {names[key]: value for key, value in given.items()}, "speculative_config")


def vllm_options(kwargs: dict[str, Any]) -> dict[str, Any]:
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
