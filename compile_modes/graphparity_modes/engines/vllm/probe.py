"""A worker extension: it counts, inside each of vLLM's workers, what ran after start-up."""

import dataclasses
import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pkgutil import resolve_name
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
_passes: list[dict[str, Any]] = []


class Probe:
    def graphparity_watch(self: Any, proofs: Sequence[str] = ()) -> None:
        """Start counting. Warm-up and capture are over by this point."""
        import torch

        for kind in graph_classes(getattr(torch, _device(self).partition(":")[0], None)):
            kind.replay = _counted(kind.replay, "replays", _replay_kind)
        # This one keeps each segment's bound method from its capture, which no later change reaches.
        breakable = _loaded("vllm.compilation.breakable_cudagraph", "BreakableCUDAGraphCapture")
        if breakable and "replays" in _calls:
            breakable.replay = _counted(breakable.replay, "replays", _replay_kind)
        for module, name in _compiled_entries(_model(self)):
            setattr(module, name, _counted(getattr(module, name), "compiled_calls"))
        for proof in proofs:
            _count_proof(proof)
        if hasattr(self, "execute_model"):
            self.execute_model = _journalled(self.execute_model)

    def graphparity_passes(self: Any) -> list[dict[str, Any]]:
        """What the scheduler has asked for since the last call."""
        taken, _passes[:] = _passes[:], []
        return taken

    def graphparity_report(self: Any) -> dict[str, Any]:
        counters = dataclasses.asdict(import_module("vllm.compilation.counter").compilation_counter)
        modules = list(model.modules()) if (model := _model(self)) is not None else []
        compiled = (
            _calls["compiled_calls"]
            or any(counters.get(name) for name in _COMPILATIONS)
            or any(getattr(module, "_compiled_bytecode", None) for module in modules)
        )
        # Where calls can be counted, code that was compiled and then bypassed is no evidence.
        bypassed = "compiled_calls" in _calls and not _calls["compiled_calls"] + _calls["replays"]
        attention = {type(module.impl).__name__ for module in modules if hasattr(module, "impl")}
        # The worker lowers this to what its attention can do, and the front end never learns of it.
        config = getattr(getattr(self, "vllm_config", None), "compilation_config", None)
        return {
            "compiled": bool(compiled) and not bypassed and os.environ.get("TORCHDYNAMO_DISABLE") != "1",
            "calls": dict(_calls),
            "captures": counters.get("num_cudagraph_captured", 0),
            "graph_mode": getattr(getattr(config, "cudagraph_mode", None), "name", None),
            "attention": ", ".join(sorted(attention)),
            "offloader": _offloader(),
            "device": _device(self),
        }


def graph_classes(backend: object) -> set[Any]:
    """A device module's graph classes: torch.cuda.CUDAGraph, torch.npu.NPUGraph, or a plugin's own."""
    named = (getattr(backend, name) for name in dir(backend) if name.endswith("Graph"))
    return {kind for kind in named if isinstance(kind, type) and "replay" in vars(kind)}


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _offloader() -> str:
    """Its class, if it holds any weights: vLLM installs one even where its options match nothing."""
    get = _loaded("vllm.model_executor.offloader.base", "get_offloader")
    offloader = get() if get else None
    holds = getattr(offloader, "module_offloaders", None) or getattr(offloader, "cpu_offload_bytes", None)
    return type(offloader).__name__ if holds else ""


def _device(worker: Any) -> str:
    """Empty where a plugin names none, as on a TPU."""
    return str(getattr(worker, "device", None) or "")


def _model(worker: Any) -> Any:
    try:
        model = worker.get_model()
    except (AttributeError, NotImplementedError):
        return None
    return model if hasattr(model, "modules") else None


def _compiled_entries(module: Any) -> Iterator[tuple[Any, str]]:
    """The outermost compiled callables: vLLM's own, and those of a plugin that calls torch.compile itself."""
    if getattr(module, "aot_compiled_fn", None) is not None:
        yield module, "aot_compiled_fn"
    elif getattr(module, "_compiled_call_impl", None) is not None:
        yield module, "_compiled_call_impl"
    elif type(module).__name__ == "OptimizedModule":
        yield module, "forward"
    elif module is not None:
        for child in module.children():
            yield from _compiled_entries(child)


def _replay_kind() -> str:
    """Runner V2 replays a full graph outside any forward context."""
    is_set = _loaded("vllm.forward_context", "is_forward_context_available")
    context = _loaded("vllm.forward_context", "get_forward_context")() if is_set and is_set() else None
    mode = getattr(getattr(context, "cudagraph_runtime_mode", None), "name", None)
    return "piecewise_replays" if mode == "PIECEWISE" else "full_replays"


def _counted(
    function: Callable[..., Any], name: str, kind: Callable[[], str] | None = None
) -> Callable[..., Any]:
    _calls[name] = 0

    def counting(*args: Any, **kwargs: Any) -> Any:
        returned = function(*args, **kwargs)
        _calls.update([name, kind()] if kind else [name])
        return returned

    return counting


def _count_proof(proof: str) -> None:
    module, _, path = proof.partition(":")
    within, _, name = path.rpartition(".")
    owner = resolve_name(f"{module}:{within}")
    counting: Any = _counted(getattr(owner, name), proof)
    bound = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(counting) if bound else counting)


def _journalled(execute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(execute)
    def journalling(plan: Any, *args: Any, **kwargs: Any) -> Any:
        cached = plan.scheduled_cached_reqs
        starts = {each.req_id: each.num_computed_tokens for each in plan.scheduled_new_reqs}
        starts |= zip(getattr(cached, "req_ids", ()), getattr(cached, "num_computed_tokens", ()), strict=True)
        spans = {
            name: [starts[name], starts[name] + n]
            for name, n in plan.num_scheduled_tokens.items()
            if name in starts
        }
        _passes.append({"spans": spans, "preempted": sorted(getattr(plan, "preempted_req_ids", None) or ())})
        return execute(plan, *args, **kwargs)

    return journalling


def __getattr__(name: str) -> type:
    if name != "ProbeAndTheirs":
        raise AttributeError(name)
    module, _, attribute = os.environ[THEIRS].rpartition(".")
    return type(name, (Probe, getattr(import_module(module), attribute)), {})
