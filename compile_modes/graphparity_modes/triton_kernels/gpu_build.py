"""Compile a launch for a CUDA target with no GPU, so that a kernel that only interprets is noticed."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction

from graphparity.errors import first_line
from graphparity_modes.triton_kernels.interpreter import is_interpreted, scope_of
from graphparity_modes.triton_kernels.launches import GPU_CAPABILITY, GPU_TARGET, LaunchLog


class _AbsentGpu:
    """As much of a driver as compiling takes. Its device keys a cache of its own in each kernel."""

    def get_current_device(self) -> str:
        return GPU_TARGET

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", GPU_CAPABILITY, 32)


def compile_for_gpu(kernel: Any, args: Any, kwargs: Any, log: LaunchLog) -> None:
    """Through Triton's own launcher, so the arguments are specialised just as they would be on a GPU."""
    name = kernel.fn.__name__
    if not (tl.core.is_builtin(tl.core.full) and tl.core.is_builtin(tl.full)):
        reason = "an earlier launch under TRITON_INTERPRET=1 left Triton unable to compile; unset it"
        log.notes[f"{name} was not compiled for a GPU: {reason}"] = None
        return
    run = getattr(JITFunction.run, "original", JITFunction.run)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # nobody asked for this build
            _compilable(kernel, (*args, *kwargs.values())),
            mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu()),
        ):
            run(kernel, *args, grid=None, warmup=True, **kwargs)
    except CompilationError as error:
        log.compile_errors.setdefault(name, _explain(error))
    except Exception as error:
        if _toolchain_works():
            log.compile_errors.setdefault(name, first_line(error))
        else:
            log.notes[f"{name} was not compiled for a GPU: this Triton has no CUDA compiler"] = None
    else:
        log.compiled.add(name)


def _toolchain_works() -> bool:
    try:
        return "nvidia" in triton.backends.backends and bool(triton.knobs.nvidia.ptxas)
    except RuntimeError:
        return False


def _explain(error: Any) -> str:
    lines, number = (error.src or "").splitlines(), getattr(error.node, "lineno", 0)
    where = f" in `{lines[number - 1].strip()}`" if 0 < number <= len(lines) else ""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{(getattr(error, 'error_message', None) or first_line(error)).splitlines()[0]}{where}"


@contextmanager
def _compilable(kernel: Any, arguments: tuple[Any, ...]) -> Iterator[None]:
    """Under TRITON_INTERPRET=1 nothing was jitted. Make what this kernel reaches jitted, for a while."""
    with ExitStack() as stack:
        if is_interpreted(kernel):
            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.interpret = False
            for function in _reachable([kernel, *filter(is_interpreted, arguments)]):
                jitted = _jitted(function)
                stack.callback(_become, function, type(function), vars(function))
                _become(function, JITFunction, vars(jitted))
                name = function.fn.__name__
                if vars(tl).get(name) is function and hasattr(tl.tensor, name):  # x.sum() for tl.sum(x)
                    stack.enter_context(mock.patch.object(tl.tensor, name, function))
        yield


def _become(function: Any, kind: type, attributes: dict[str, Any]) -> None:
    function.__class__, function.__dict__ = kind, attributes


@cache
def _jitted(function: Any) -> Any:
    return JITFunction(function.fn, **function.kwargs)


def _reachable(functions: list[Any]) -> list[Any]:
    """These, and each interpreted function that a name in one of them may stand for."""
    for function in functions:  # it grows
        code = function.fn.__code__
        scopes = [scope_of(function.fn), vars(tl)]
        for scope in scopes:  # so does this
            for value in map(scope.get, (*code.co_names, *code.co_freevars)):
                if is_interpreted(value) and not any(value is known for known in functions):
                    functions.append(value)
                elif isinstance(value, ModuleType) and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
    return functions
