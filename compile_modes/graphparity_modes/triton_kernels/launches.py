"""Every Triton launch passes through here: to the GPU as it is, or for CPU tensors to the interpreter."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch

from graphparity_modes.machine.storage import call_opaque
from graphparity_modes.triton_kernels.log import (
    LaunchLog,
    OutOfBounds,
    Uninterpretable,
    WantsGpu,
    describe_config,
    is_interpreted,
    kernel_tensors,
    running_log,
)


@contextmanager
def intercept_launches(log: LaunchLog | None = None) -> Iterator[None]:
    """Log Triton launches, and interpret those on CPU tensors. With no `log`, the enclosing one is used."""
    token = running_log.set(log or running_log.get())
    try:
        with ExitStack() as stack:
            if _has_triton():
                _install(stack)
            yield
    finally:
        running_log.reset(token)


def interpret_triton() -> None:
    """From now on in this process, a Triton kernel that is launched on CPU tensors is interpreted."""
    if _has_triton():
        _install(_forever)


_forever = ExitStack()


def _has_triton() -> bool:
    return "triton" in sys.modules or _can_import_triton()


@cache
def _can_import_triton() -> bool:
    """Whether Triton can be imported. A launcher may not import it until it is first called."""
    try:
        import triton  # noqa: F401
    except ImportError:
        return False
    return True


def _install(stack: ExitStack) -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    for kind, wrap in ((JITFunction, _launcher), (InterpretedFunction, _launcher), (Autotuner, _tuner)):
        if not hasattr(kind.run, "original"):
            replacement: Any = torch.compiler.disable(wrap(kind.run))  # or Dynamo traces the interpreter
            replacement.original = kind.run
            stack.enter_context(mock.patch.object(kind, "run", replacement))


def _on_cpu(args: Any, kwargs: Any) -> bool:
    return all(tensor.device.type == "cpu" for tensor in kernel_tensors((args, kwargs)))


def _launcher(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        log, name = running_log.get() or LaunchLog(), kernel.fn.__name__
        if not _on_cpu(args, kwargs):
            log.count += 1
            log.kernels[name] = "the interpreter" if is_interpreted(kernel) else "the GPU"
            compiled = original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            log.finished += not warmup and (callable(grid) or all(grid))
            return compiled
        if log.prefer_gpu and not is_interpreted(kernel):
            raise WantsGpu
        if warmup:
            return None
        # Late, so that a Triton with another interpreter breaks nothing that runs on its device.
        from graphparity_modes.triton_kernels.gpu_build import compile_for_gpu
        from graphparity_modes.triton_kernels.interpreter import fixed_grid, interpret

        log.count += 1
        log.kernels[name] = "the interpreter"
        if log.gpu_compile:
            compile_for_gpu(kernel, args, kwargs, log)
        try:
            output = call_opaque(
                interpret, kernel, grid := fixed_grid(kernel, grid, args, kwargs), args, kwargs
            )
        except (OutOfBounds, Uninterpretable) as failure:
            log.failure = log.failure or failure
            raise
        log.finished += all(grid)
        return output

    return run


def _tuner(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        log, name, on_cpu = running_log.get() or LaunchLog(), tuner.base_fn.__name__, _on_cpu(args, kwargs)
        if len(tuner.configs) == 1 or not (on_cpu or log.tries_configs):
            return original(tuner, *args, **kwargs)
        if not log.tries_configs:
            log.notes[f"{name} is autotuned, and only its first config was run"] = None
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        known = log.configs.setdefault(name, [])
        known += [config for config in configs if config not in known]
        if log.chosen and log.chosen[0] == name:
            configs.sort(key=lambda config: (name, config) != log.chosen)
        elif not on_cpu:
            return original(tuner, *args, **kwargs)
        for config in configs:
            errors = dict(log.compile_errors)
            log.tried[key := (name, describe_config(config))] = None
            try:
                with mock.patch.object(tuner, "configs", [config]):
                    return original(tuner, *args, **kwargs)
            except Exception as error:
                if config is configs[-1] or not _is_passed_over(error):
                    raise
                log.compile_errors = errors
                del log.tried[key]
                log.notes[f"{name} cannot use the config {key[1]}, which its autotuner passes over"] = None
        return None

    return run


def _is_passed_over(error: Exception) -> bool:
    """Whether an autotuner would drop the config that raised this, and go on."""
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    is_static = isinstance(error, AssertionError) and any("static_assert" in name for name in functions)
    return is_static or type(error).__name__ in (
        "OutOfResources",
        "CompileTimeAssertionFailure",
        "PTXASError",
    )
