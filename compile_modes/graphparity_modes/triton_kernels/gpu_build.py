"""Compile a launch for a CUDA target with no GPU, so that a kernel that only interprets is noticed."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction

from graphparity.errors import first_line
from graphparity_modes.triton_kernels.log import GPU_CAPABILITY, GPU_TARGET, LaunchLog, is_interpreted


class _AbsentGpu:
    """A stub driver, enough to compile with. Its device name gives it a separate cache in each kernel."""

    def get_current_device(self) -> str:
        return GPU_TARGET

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", GPU_CAPABILITY, 32)


def compile_for_gpu(kernel: Any, args: Any, kwargs: Any, log: LaunchLog) -> None:
    """Compile through Triton's own launcher, so that arguments are specialised just as on a GPU."""
    name = kernel.fn.__name__
    if not (tl.core.is_builtin(tl.core.full) and tl.core.is_builtin(tl.full)):
        reason = "an earlier launch under TRITON_INTERPRET=1 left Triton unable to compile; unset it"
        log.notes[f"{name} was not compiled for a GPU: {reason}"] = None
        return
    run = getattr(JITFunction.run, "original", JITFunction.run)
    with (
        warnings.catch_warnings(action="ignore"),  # nobody asked for this build
        _compilable([kernel, *args, *kwargs.values()]),
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu()),
    ):
        keywords = {key: _jitted(value) for key, value in kwargs.items()}
        try:
            run(_jitted(kernel), *map(_jitted, args), grid=None, warmup=True, **keywords)
        except CompilationError as error:
            log.compile_errors.setdefault(name, _explain(error))
        except Exception as error:
            if _toolchain_works() and not is_interpreted(kernel):
                log.compile_errors.setdefault(name, first_line(error))
            else:
                log.notes[f"{name} was not compiled for a GPU: {first_line(error)}"] = None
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
def _compilable(arguments: list[Any]) -> Iterator[None]:
    """Temporarily jit each function that a kernel reaches, since TRITON_INTERPRET=1 left them unjitted."""
    functions = list(filter(is_interpreted, arguments))
    with suppress(ImportError):  # the launcher imports it, and it refuses to load with the switch flipped
        import_module("triton.experimental.gluon")
    with ExitStack() as stack:
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = False
        for function in functions:  # it grows, and ends because a name that was found is jitted
            for scope, name in _interpreted_names(function.fn):
                functions.append(scope[name])
                stack.callback(scope.__setitem__, name, scope[name])
                scope[name] = _jitted(scope[name])
                if scope is vars(tl) and hasattr(tl.tensor, name):  # x.sum() for tl.sum(x)
                    stack.enter_context(mock.patch.object(tl.tensor, name, scope[name]))
            for cell in function.fn.__closure__ or ():
                if is_interpreted(cell.cell_contents):
                    functions.append(cell.cell_contents)
                    stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    cell.cell_contents = _jitted(cell.cell_contents)
        yield


def _interpreted_names(function: Any) -> Iterator[tuple[dict[str, Any], str]]:
    scopes = [function.__globals__, vars(tl)]
    for scope in scopes:  # it grows
        for name in function.__code__.co_names:
            if is_interpreted(value := scope.get(name)):
                yield scope, name
            elif isinstance(value, ModuleType) and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))


def _jitted(value: Any) -> Any:
    return _twin(value) if is_interpreted(value) else value


@cache
def _twin(function: Any) -> Any:
    return JITFunction(function.fn, **function.kwargs)
