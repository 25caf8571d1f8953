"""A worker extension: it counts, inside each of vLLM's workers, what ran after start-up."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

# vLLM takes one extension class. This names the user's own, which is then mixed in.
THEIRS = "GRAPHPARITY_VLLM_EXTENSION"

# num_models_seen is not among them: it counts a model that was only prepared for compilation.
_COMPILATIONS = (
    "num_graphs_seen",
    "num_backend_compilations",
    "num_compiled_artifacts_loaded",
    "num_aot_compiles",
    "num_aot_artifacts_loaded",
    "stock_torch_compile_count",
)

_calls: Counter[str] = Counter()


class Probe:
    def graphparity_watch(self: Any) -> None:
        """Start counting graph replays and compiled calls. Warm-up and capture are over by this point."""
        import torch

        for kind in graph_classes(getattr(torch, torch.device(self.device).type, None)):
            kind.replay = _counted(kind.replay, "replays")
        for module in _modules(self):
            if getattr(module, "aot_compiled_fn", None) is not None:
                module.aot_compiled_fn = _counted(module.aot_compiled_fn, "compiled_calls")

    def graphparity_report(self: Any) -> dict[str, Any]:
        counters = dataclasses.asdict(import_module("vllm.compilation.counter").compilation_counter)
        modules = _modules(self)
        compiled = any(counters.get(name) for name in _COMPILATIONS) or any(
            getattr(module, "_compiled_bytecode", None) for module in modules
        )
        # Where calls can be counted, code that was compiled and then bypassed is no evidence.
        bypassed = "compiled_calls" in _calls and not _calls["compiled_calls"] + _calls["replays"]
        attention = {type(module.impl).__name__ for module in modules if hasattr(module, "impl")}
        return {
            "compiled": bool(compiled) and not bypassed and os.environ.get("TORCHDYNAMO_DISABLE") != "1",
            "calls": dict(_calls),
            "captures": counters.get("num_cudagraph_captured", 0),
            "attention": ", ".join(sorted(attention)),
            "device": str(self.device),
        }


def graph_classes(backend: object) -> set[Any]:
    """A device module's graph classes: torch.cuda.CUDAGraph, torch.npu.NPUGraph, or a plugin's own."""
    named = (getattr(backend, name) for name in dir(backend) if name.endswith("Graph"))
    return {kind for kind in named if isinstance(kind, type) and "replay" in vars(kind)}


def _modules(worker: Any) -> list[Any]:
    model = worker.get_model()
    return list(model.modules()) if hasattr(model, "modules") else []


def _counted(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    _calls[name] = 0

    def counting(*args: Any, **kwargs: Any) -> Any:
        _calls[name] += 1
        return function(*args, **kwargs)

    return counting


def __getattr__(name: str) -> type:
    if name != "ProbeAndTheirs":
        raise AttributeError(name)
    module, _, attribute = os.environ[THEIRS].rpartition(".")
    return type(name, (Probe, getattr(import_module(module), attribute)), {})
