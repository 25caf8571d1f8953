"""One launch through Triton's interpreter, for an ordinary kernel, with no TRITON_INTERPRET to set."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import interpreter_builder
from triton.runtime.jit import JITFunction

from graphparity.errors import first_line
from graphparity_modes.machine import private
from graphparity_modes.triton_kernels.arithmetic import (
    correct_narrow_floats,
    interpreted_libdevice,
    with_libdevice,
)
from graphparity_modes.triton_kernels.log import OutOfBounds, Uninterpretable, kernel_tensors

# By the builder's method: the positions of its pointer and its mask, and whether it writes.
_ACCESSES = {
    "create_masked_load": (0, 1, False),
    "create_masked_store": (0, 2, True),
    "create_atomic_rmw": (1, 3, True),
    "create_atomic_cas": (0, None, True),
}


class _Memory:
    """What one launch may touch: the whole storage behind each tensor that it was given."""

    def __init__(self, kernel: str, arguments: dict[str, Any]) -> None:
        self._kernel = kernel
        self._tensors = [(name, x) for name, value in arguments.items() for x in kernel_tensors(value)]
        storages = [tensor.untyped_storage() for _, tensor in self._tensors]
        self._starts = np.array([storage.data_ptr() for storage in storages], np.int64)
        self._ends = self._starts + np.array([storage.nbytes() for storage in storages], np.int64)
        self._known = True

    def forging(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def cast(*args: Any, **kwargs: Any) -> Any:
            self._known = False  # a table of pointers may lead anywhere
            return method(*args, **kwargs)

        return cast

    def checking(self, name: str) -> Callable[..., Any]:
        method, (pointer, mask, writes) = getattr(interpreter_builder, name), _ACCESSES[name]

        def access(*args: Any, **kwargs: Any) -> Any:
            if self._known:
                addresses = args[pointer].data.astype(np.int64)
                active = True if mask is None else args[mask].data.astype(bool)
                width = max(1, args[pointer].get_element_ty().primitive_bitwidth // 8)
                self._check(addresses[np.broadcast_to(active, addresses.shape)], width, writes)
            return method(*args, **kwargs)

        return access

    def _check(self, addresses: Any, width: int, writes: bool) -> None:
        column = addresses.reshape(-1, 1)
        stray = addresses[~((column >= self._starts) & (column + width <= self._ends)).any(axis=1)]
        if not stray.size:
            return
        address = int(stray[0])
        nearest = int(np.maximum(self._starts - address, address - self._ends).argmin())
        name, tensor = self._tensors[nearest]
        offset = (address - tensor.data_ptr()) // width
        side = "before the start" if address < self._starts[nearest] else "past the end"
        program, verb = list(interpreter_builder.grid_idx), "writes" if writes else "reads"
        raise OutOfBounds(
            f"program {program} of {self._kernel} {verb} "
            f"{name} at offset {offset}, {side} of its {list(tensor.shape)} tensor",
            writes,
            tensor.untyped_storage(),
        )


@contextmanager
def checked_addresses(kernel: str, arguments: dict[str, Any]) -> Iterator[None]:
    memory = _Memory(kernel, arguments)
    methods = {name: memory.checking(name) for name in _ACCESSES}
    methods["create_int_to_ptr"] = memory.forging(interpreter_builder.create_int_to_ptr)
    with mock.patch.dict(vars(interpreter_builder), methods):
        yield


def fixed_grid(kernel: Any, grid: Any, args: Any, kwargs: Any) -> tuple[int, ...]:
    """Evaluate the grid at launch time: a grid function is host code, which a replay never runs."""
    return tuple(map(int, grid(_bind(kernel, args, kwargs)) if callable(grid) else grid))


def interpret(kernel: Any, grid: tuple[int, ...], args: Any, kwargs: Any) -> None:
    arguments = _bind(kernel, args, kwargs)
    name = kernel.fn.__name__
    with (
        private.without_dispatch_modes(),
        np.errstate(all="ignore"),
        correct_narrow_floats(),
        _scalars_as_indices(),
        # Half of the time goes to working out overflows, which only a debug build would report.
        mock.patch.dict(
            vars(interpreter_builder.options), sanitize_overflow=interpreter_builder.options.debug
        ),
        interpreted_libdevice(),
        checked_addresses(name, arguments),
        _device_functions() as prepare,
    ):
        for key, value in arguments.items():
            if type(value) is float and key not in kernel.fn.__annotations__:  # a GPU gets a float32 scalar
                handle = interpreter.TensorHandle(np.array([value], np.float32), tl.float32)
                arguments[key] = tl.tensor(handle, tl.float32)
        try:
            interpreter.GridExecutor(prepare(kernel), kernel.arg_names, grid, kernel.pre_run_hooks)(
                **arguments
            )
        except InterpreterError as error:
            cause = error.__cause__ or error
            if isinstance(cause, OutOfBounds | AssertionError):  # the kernel's own faults
                raise cause from None
            reason = f"Triton's interpreter cannot run {name} ({first_line(cause)}); check it on a GPU"
            raise Uninterpretable(reason) from cause


def _scalars_as_indices() -> AbstractContextManager[Any]:
    """Let scalars be loop bounds. Triton 3.6 calls int() on a 1-element array, which numpy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    return mock.patch.object(interpreter, "_patch_lang_tensor", patch)


def _scope_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope: dict[str, Any] = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    return scope


def _bind(kernel: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    own = {key: value for key, value in kwargs.items() if key in kernel.arg_names}  # not num_warps and such
    bound = inspect.signature(kernel.fn).bind(*args, **own)
    bound.apply_defaults()
    return dict(bound.arguments)


@contextmanager
def _device_functions() -> Iterator[Callable[[Any], Any]]:
    """Let a kernel call other jitted functions, tl.sum among them, and leave `tl` unpatched afterwards."""
    prepared: dict[Any, Any] = {}

    def prepare(kernel: Any) -> Any:
        if kernel.fn not in prepared:
            rewritten = _rewrite(kernel.fn)
            scope = vars(interpreter) | with_libdevice(_scope_of(kernel.fn))
            function = FunctionType(rewritten.__code__, scope, argdefs=kernel.fn.__defaults__)
            function.__annotations__ = rewritten.__annotations__
            function.__kwdefaults__ = rewritten.__kwdefaults__
            prepared[kernel.fn] = function
        return prepared[kernel.fn]

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return prepare(kernel)(*args, **kwargs)

    def as_method(kernel: Any, instance: Any, owner: Any = None) -> Any:  # x.sum() for tl.sum(x)
        return kernel if instance is None else MethodType(partial(call, kernel), instance)

    with ExitStack() as stack:
        for kind in (JITFunction, interpreter.InterpretedFunction):
            stack.enter_context(mock.patch.object(kind, "__call__", call))
        stack.enter_context(mock.patch.object(JITFunction, "__get__", as_method, create=True))
        # The standard library spells its builtins `core.x`, and the launch itself patches only `tl.x`.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield prepare


@lru_cache(maxsize=512)
def _rewrite(function: Any) -> Any:
    """Rewrite a copy of a kernel for the interpreter, whose rewriter adds names to a function's globals."""
    copy = FunctionType(function.__code__, _scope_of(function), closure=function.__closure__)
    copy.__defaults__, copy.__annotations__ = function.__defaults__, function.__annotations__
    return interpreter.FunctionRewriter(copy).rewrite_ast()
