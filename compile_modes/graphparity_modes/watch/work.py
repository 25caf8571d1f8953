"""What each module of a model does in one step: the Python that it calls, and the ops that compute."""

import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphparity_modes.machine import private
from graphparity_modes.machine.memory import without_collection
from graphparity_modes.machine.storage import is_strided, tensors_in
from graphparity_modes.models.layers import unwrapped
from graphparity_modes.triton_kernels.log import LaunchLog

WHOLE_MODEL = ""

# A wrapper does these to suit its kernel, and does them as well when it then falls back.
_COPIES = ("copy", "clone", "cat", "stack", "repeat", "constant_pad_nd", "unsafe_view", "lift_fresh", "set")
_ALLOCATIONS = ("empty", "zero", "ones", "full", "fill", "new_", "scalar_tensor", "resize")
# One linear layer becomes any of these, by its input's shape and strides.
_MATMULS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("mm", "bmm", "mv"), ("matmul",)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), ("matmul", "add")),
}


_MODULE_CALL = private.module_call_code()

_HALF = (torch.bfloat16, torch.float16)
_WATCHERS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


@dataclass
class Work:
    """What one module did."""

    functions: set[object] = field(default_factory=set)  # those that it called itself
    ops: Counter[str] = field(default_factory=Counter)  # its computing ops, with its children's
    used: Counter[str] = field(default_factory=Counter)  # those of them that the step's results depend on
    launches: int = 0  # of Triton kernels, with its children's
    casts: dict[str, str] = field(default_factory=dict)  # by half-precision dtype: its first line to cast so

    def added_to(self, before: "Work") -> bool:
        return bool(self.used - before.ops)

    def took_from(self, before: "Work") -> bool:
        # Against all ops: what feeds a kernel that torch cannot see into looks unused.
        return bool(before.used - self.ops)


@dataclass(frozen=True)
class _Call:
    names: tuple[str, ...]  # none if it computes nothing
    modules: frozenset[str]
    needs: tuple[int, ...]  # the calls that made its inputs


class Activity(private.DispatchMode):
    """Watches one step. A custom operator counts by the ops in its body, since that too may fall back."""

    def __init__(self, model: Any, launches: LaunchLog) -> None:
        super().__init__()
        self._launches, self._launched = launches, Counter[str]()
        self._names = {id(module): name for name, module in unwrapped(model).named_modules()}
        self._stack = [WHOLE_MODEL]
        self._functions: dict[str, set[object]] = defaultdict(set)
        self._casts: dict[str, dict[str, str]] = defaultdict(dict)
        self._calls: list[_Call] = []
        self._makers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by storage: its last writer
        self._depth = 0  # of calls into this mode

    @contextmanager
    def watching(self) -> Iterator[None]:
        profiler = sys.getprofile()
        with without_collection(), self:  # a finaliser is not one of the model's functions
            sys.setprofile(self._see_python)
            try:
                yield
            finally:
                sys.setprofile(profiler)

    def by_module(self, results: Sequence[torch.Tensor]) -> dict[str, Work]:
        """Each module's work, where `results` are the tensors that the step was run for."""
        work = defaultdict(
            Work,
            {
                name: Work(
                    set(map(_picklable, functions)), launches=self._launched[name], casts=self._casts[name]
                )
                for name, functions in self._functions.items()
            },
        )
        needed = set(self._makers_of(results))
        for index, call in reversed(list(enumerate(self._calls))):
            if index in needed:
                needed.update(call.needs)
            for module in call.modules:
                work[module].ops.update(call.names)
                work[module].used.update(call.names if index in needed else ())
        return dict(work)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._depth += 1
        try:
            return self._see_op(func, bool(types), args, kwargs or {})
        finally:
            self._depth -= 1

    def _see_op(self, op: Any, has_subclass: bool, args: Any, kwargs: Any) -> Any:
        first, inputs = len(self._calls), tensors_in((args, kwargs))
        composite = private.is_composite(op)
        if not has_subclass and (composite or private.is_library_operator(op)):
            with self:
                run = private.call_composite if composite else private.call_body
                output = run(op, args, kwargs)
            if composite or any(call.names for call in self._calls[first:]):
                return output
        else:
            output = op(*args, **kwargs)
        outputs = tensors_in(output) or (
            inputs if private.is_operator(op) and private.writes_arguments(op) else []
        )
        if dtype := half_cast(inputs, outputs):
            self._casts[self._stack[-1]].setdefault(dtype, calling_line())
        self._calls.append(
            _Call(
                _computing_names(op, [*args, *kwargs.values()]),
                frozenset(self._stack),
                self._makers_of(inputs),
            )
        )
        self._makers.update(dict.fromkeys(map(_memory_of, outputs), len(self._calls) - 1))
        return output

    def _makers_of(self, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        return tuple(self._makers[memory] for memory in map(_memory_of, tensors) if memory in self._makers)

    def _see_python(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._depth:
            return
        if frame.f_code is _MODULE_CALL and event == "call":
            self._stack.append(self._names.get(id(frame.f_locals["self"]), self._stack[-1]))
            self._launched[self._stack[-1]] -= self._launches.finished
        if event == "call":
            self._functions[self._stack[-1]].add(frame.f_code)
        elif event == "c_call":
            self._functions[self._stack[-1]].add(getattr(argument, "__qualname__", None))
        elif frame.f_code is _MODULE_CALL and event == "return":
            while self._launches.casts:
                self._casts[self._stack[-1]].setdefault(self._launches.casts.pop(), "a Triton kernel")
            self._launched[self._stack.pop()] += self._launches.finished


def _picklable(called: object) -> object:
    return (hash(called), called.co_firstlineno, called.co_code) if isinstance(called, CodeType) else called


def _memory_of(tensor: torch.Tensor) -> Any:
    """The tensor's storage. Tensors that have none of their own, such as quantized ones, share one key."""
    return tensor.untyped_storage() if is_strided(tensor) else torch.Tensor


def _computing_names(op: Any, arguments: Sequence[Any]) -> tuple[str, ...]:
    """The op with its switches and factors. Sizes are left out, since a wrapper may reshape."""
    if not private.is_operator(op) or private.is_library_operator(op):
        return (str(op),)
    name = op.overloadpacket.__name__.lstrip("_")
    moves = (
        op.is_view or name.rstrip("_") in _COPIES or name.endswith("_copy") or name.startswith(_ALLOCATIONS)
    )
    settings = [each for each in arguments if isinstance(each, bool | float)]
    return () if moves else tuple(f"{each}{settings}" for each in _MATMULS.get(name, (name,)))


def half_cast(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> str | None:
    """The half-precision dtype to which an op with these tensors rounded float32, if it did."""
    dtype = next((tensor.dtype for tensor in outputs if tensor.dtype in _HALF), None)
    rounds = dtype is not None and any(tensor.dtype is torch.float32 for tensor in inputs)
    return str(dtype).removeprefix("torch.") if rounds else None


def calling_line() -> str:
    """The innermost running line that is neither torch's nor the watcher's."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_WATCHERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"
