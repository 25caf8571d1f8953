"""Every use of a private torch API. test_private.py fails when one of them changes."""

import contextlib
import logging
import os
import pathlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch.utils import _python_dispatch, _pytree

from graphparity.outside import UNCACHED_COMPILERS

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten

_RAISED_RECOMPILE_LIMIT = 64
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Whose own functions export, save, load and trace. Compiled code never runs under them.
_COMPILERS = frozenset(("torch.export", "torch._inductor", "torch._dynamo.convert_frame"))
_TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler", "quantized", "mkldnn", "mkl", "onednn", "inductor")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every ATen call, and leaves torch.compile working."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep Dynamo compiling. By default it permanently skips each frame that it meets under a mode."""
        return True


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    manager: contextlib.AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
    return manager


def active_dispatch_modes() -> list[Any]:
    return list(_python_dispatch._get_current_dispatch_mode_stack())


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def writes_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def is_library_operator(function: Any) -> bool:
    """Whether this is an operator added through torch.library, as opposed to one of torch's own."""
    if not is_operator(function):
        return False
    return function.namespace not in _TORCH_NAMESPACES and "c10d" not in function.namespace


def operator_of(function: Any) -> Any:
    """The one overload behind any spelling of an operator, or None."""
    function = getattr(function, "_opoverload", function)
    if isinstance(function, torch._ops.OpOverloadPacket) and len(function.overloads()) == 1:
        return getattr(function, function.overloads()[0])
    return function if is_operator(function) else None


def parameter_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_parameters(operator: Any) -> set[str]:
    return {a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write}


def call_body(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call the device's implementation directly, so that active dispatch modes see the calls inside it."""
    kinds = {leaf.device.type for leaf in flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)}
    key = torch._C._dispatch_key_for_device(min(kinds - {"cpu"}, default="cpu"))
    return operator.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)


def custom_op_bodies(function: Any) -> dict[str | None, Callable[..., Any]]:
    """The table through which a `torch.library.custom_op` finds each device's code; for others, nothing."""
    return function._backend_fns if isinstance(function, torch._library.custom_ops.CustomOpDef) else {}


def is_composite(operator: Any) -> bool:
    """Whether the operator is only a sequence of others. Modes see one whole only under inference mode."""
    return (
        is_operator(operator)
        and torch._C._dispatch_has_kernel(operator.name())
        and (torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE))
    )


def call_composite(operator: Any, args: Any, kwargs: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def module_call_code() -> Any:
    """The code of the function that runs a module's hooks and its `forward`."""
    return torch.nn.Module._call_impl.__code__


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def claiming_to_compile() -> contextlib.AbstractContextManager[Any]:
    """Make `torch.compiler.is_compiling()` true, however it was imported."""
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)


def lacks_fake_implementation(error: BaseException) -> bool:
    unsupported = torch._subclasses.fake_tensor.UnsupportedOperatorException
    return isinstance(error, unsupported) or "no fake impl" in str(error)


def inductor_calls_through(caller: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Each run of Inductor's generated code becomes `caller(function, *arguments)`."""
    if (module := sys.modules.get("torch._inductor.output_code")) is None:
        return contextlib.nullcontext()
    run = module.CompiledFxGraph.__call__
    return mock.patch.object(
        module.CompiledFxGraph, "__call__", lambda graph, inputs: caller(run, graph, inputs)
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one was made a view of."""
    return tensor._base


def keep_address(tensor: torch.Tensor) -> None:
    """Tell Inductor's CUDA graphs that this tensor never moves, so that they may write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def backend_names() -> list[str]:
    return list(torch.compiler.list_backends(exclude_tags=()))  # type: ignore[arg-type,unused-ignore]


def configured_backend(
    backend: Any, mode: str | None, options: Any, dynamic: bool | None
) -> Callable[..., Any]:
    """The object that torch.compile itself would hand to Dynamo for these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def cpp_compiler_works() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError):
        return False
    return True


def has_compiled_before() -> bool:
    """Whether Inductor's cache folder, which outlives a process, has compiled graphs."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return pathlib.Path(cache_dir(), "fxgraph").is_dir()


@contextlib.contextmanager
def uncached_compilers() -> Iterator[None]:
    """Compile each graph anew. A C++ kernel is still found by its own text, which no edit can leave stale."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    switches = {
        "TORCHINDUCTOR_FX_GRAPH_CACHE": (inductor, "fx_graph_cache"),
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": (inductor, "fx_graph_remote_cache"),
        "TORCHINDUCTOR_AUTOGRAD_CACHE": (autograd, "enable_autograd_cache"),
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": (autograd, "enable_remote_autograd_cache"),
    }
    with contextlib.ExitStack() as stack:
        for name in UNCACHED_COMPILERS.keys() - os.environ.keys():  # whoever sets one is checking that cache
            os.environ[name] = UNCACHED_COMPILERS[name]
            stack.callback(os.environ.pop, name, None)
            if name in switches:
                config, switch = switches[name]
                stack.enter_context(config.patch({switch: False}))
        yield


def machine_survey() -> Callable[[], None]:
    """Inductor's once-per-process probes, as a function. Its imports are done, so a thread can run it."""
    import torch.utils._filelock
    import torch.utils.cpp_extension  # noqa: F401
    from torch._inductor import codecache, cpu_vec_isa  # noqa: F401
    from torch._inductor.runtime import triton_compat

    def survey() -> None:
        cpu_vec_isa.valid_vec_isa_list()
        if triton_compat.HAS_TRITON:
            triton_compat.triton_key()

    return survey


def ready_cpp_compiler() -> None:
    """Leave in Inductor's cache what every kernel needs first: trial builds, and a precompiled header."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    CppPythonBindingsCodeCache.load_pybinding_async([], "")  # builds no kernel until its result is asked for


@contextlib.contextmanager
def on_compile_cache_miss(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` before Inductor compiles a cacheable graph that is missing from its cache."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    try_load = AOTAutogradCache.try_load

    def watched(*args: Any, **kwargs: Any) -> Any:
        misses = _counters()["aot_autograd"]["autograd_cache_miss"]
        found = try_load(*args, **kwargs)
        if _counters()["aot_autograd"]["autograd_cache_miss"] > misses:
            notify()
        return found

    with mock.patch.object(AOTAutogradCache, "try_load", staticmethod(watched)):
        yield


def forget_compile_threads() -> None:
    """Drop Inductor's thread pool in a fork, where it would hand work to threads that do not exist."""
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.pool.cache_clear()


def raise_recompile_limit() -> None:
    """Raise Dynamo's recompile limit for a workload's many shapes, unless the user has set it."""
    config: Any = torch._dynamo.config
    if config._is_default("recompile_limit"):
        config.recompile_limit = _RAISED_RECOMPILE_LIMIT


def is_dynamo_signal(error: Exception) -> bool:
    """Whether this is the exception that Dynamo raises through the back end to restart tracing."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def is_compiler_error(error: BaseException) -> bool:
    """Whether the compiler or exporter raised this error, as opposed to the compiled code."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) or not _COMPILERS.isdisjoint(modules)


@contextlib.contextmanager
def borrowed_dynamo() -> Iterator[None]:
    """Compile as a new process would, and leave the caller's counters and graphs as they were."""
    from torch._dynamo import convert_frame, pgo

    counters = {group: counts.copy() for group, counts in _counters().items()}
    known = set(convert_frame.input_codes.seen_ids)
    _counters().clear()
    try:
        with mock.patch.object(pgo, "_CODE_STATE", None):  # what Dynamo has learnt about which sizes vary
            yield
    finally:
        for reference in list(convert_frame.input_codes.seen):
            if (code := reference()) is not None and id(code) not in known:
                torch._dynamo.eval_frame.remove_from_cache(code)
                convert_frame.input_codes.seen.remove(reference)
                convert_frame.input_codes.seen_ids.discard(id(code))
        _counters().clear()
        _counters().update(counters)


def _counters() -> Any:
    return torch._dynamo.utils.counters


def graphs_from_cache() -> int:
    return int(_counters()["inductor"]["fxgraph_cache_hit"])


def graph_breaks() -> int:
    return int(sum(_counters()["graph_break"].values()))


def graphs_compiled() -> int:
    return int(_counters()["stats"]["unique_graphs"])


def skipped_cuda_graphs() -> int:
    return int(_counters()["inductor"]["cudagraph_skips"])


def inductor_makes_cuda_graphs(mode: str | None, options: dict[str, Any]) -> bool:
    """Whether Inductor will use CUDA graphs, given these arguments, its config and the environment."""
    from torch._inductor import config

    with inductor_settings(mode, options):
        return bool(config.triton.cudagraphs)


def hit_recompile_limit() -> bool:
    return any(
        "recompile" in reason.lower() and "limit" in reason.lower() for reason in _counters()["unimplemented"]
    )


@contextlib.contextmanager
def on_suppressed_error(notify: Callable[[str], None]) -> Iterator[None]:
    """Call `notify` when Dynamo gives up on a frame, which it reports only in its log."""

    class Listener(logging.Filter):
        def filter(self, record: logging.LogRecord) -> bool:
            if "WON'T CONVERT" in (message := record.getMessage()):
                notify(message)
            return True

    logger, listener = logging.getLogger("torch._dynamo.convert_frame"), Listener()
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addFilter(listener)
    try:
        yield
    finally:
        logger.removeFilter(listener)
        logger.setLevel(level)


def collectives_so_far() -> int | None:
    """The process group's own count, which includes those of compiled code. A plugin's may keep none."""
    world: Any = torch.distributed.group.WORLD
    try:
        return int(world._get_sequence_number_for_group())
    except RuntimeError:
        return None


def save_aot_package(program: torch.export.ExportedProgram, path: str) -> None:
    from torch import _inductor

    _inductor.aoti_compile_and_package(program, package_path=path)


def load_aot_package(path: str) -> Callable[..., Any]:
    from torch import _inductor

    return _inductor.aoti_load_package(path)


def inductor_settings(mode: str | None, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Apply torch.compile's `mode` and `options` to every compilation inside this context."""
    from torch._inductor import config

    wrapper = torch._TorchCompileInductorWrapper(mode, options, None)
    manager: contextlib.AbstractContextManager[Any] = config.patch(wrapper.config)
    return manager


def bisect_compiler(is_right: Callable[[], bool]) -> tuple[str, str | None, str | None] | None:
    """The back end, the subsystem and the pass or lowering that torch's bisector blames."""
    from torch._inductor.compiler_bisector import CompilerBisector

    found = CompilerBisector.do_bisect(is_right)
    return None if found is None else (found.backend, found.subsystem, found.debug_info)


def version_of(tensor: torch.Tensor) -> int:
    """How often autograd has seen this memory written."""
    return tensor._version
