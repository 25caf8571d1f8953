"""Writes down each ATen call of a capture on a CPU, with the memory that it reads and writes."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphparity_modes.machine import private
from graphparity_modes.machine.storage import RecordingMode, tensors_in

_aten = torch.ops.aten


class CaptureError(RuntimeError):
    """The captured function does something that a graph cannot record."""


class HostRead(CaptureError):
    """The captured function reads a device tensor's values on the host."""


class NumpyRead(HostRead):
    """The captured function hands a tensor to numpy, where a recorder cannot follow."""


def reads_on_host(func: Any, args: Any, kwargs: Any) -> bool:
    if func in (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default):
        masked = any(index is not None and index.dtype == torch.bool for index in args[1])
        return masked and (func is _aten.index.Tensor or args[2].numel() > 1)
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


@dataclass(eq=False)
class Buffer:
    """One allocation. A temporary has memory only while a replay needs it."""

    memory: torch.UntypedStorage | None
    lasting: bool


@dataclass(frozen=True, eq=False)
class View:
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool

    def tensor(self) -> torch.Tensor:
        assert self.buffer.memory is not None
        view = torch.empty(0, dtype=self.dtype).set_(
            self.buffer.memory, self.offset, self.shape, self.strides
        )
        return view.conj() if self.conjugate else view


@dataclass(eq=False)
class TapedCall:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    reads: list[Buffer]
    makes: list[Buffer | None]  # by output; None for one that aliases something older
    releases: list[Buffer] = field(default_factory=list)

    def replay(self) -> None:
        output = self.function(*_thaw(self.args), **_thaw(self.kwargs))
        for buffer, tensor in zip(self.makes, tensors_in(output), strict=True):
            if buffer is not None and buffer.lasting and buffer.memory is not None:
                buffer.memory.copy_(tensor.untyped_storage())
            elif buffer is not None:
                buffer.memory = tensor.untyped_storage()
        for buffer in self.releases:
            buffer.memory = None


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _thaw(value: Any) -> Any:
    if type(value) is View:
        return value.tensor()
    if type(value) in (list, tuple):
        return type(value)(map(_thaw, value))
    if type(value) is dict:
        return {key: _thaw(item) for key, item in value.items()}
    return value


class Tape(RecordingMode):
    def __init__(self, host_tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[TapedCall] = []
        self.buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        # Memory that would stay on the host beside a GPU. Reading it is allowed, and freezes what was read.
        self._host = weakref.WeakSet(tensor.untyped_storage() for tensor in host_tensors)
        self._launches = 0
        self._held_back: list[HostRead] | None = None  # a list while inside a library op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if not all(map(is_plain, tensors)):
            return NotImplemented  # let the subclass turn it into calls on plain tensors
        if not private.is_operator(func):
            raise CaptureError(f"{func} branches on the host, which a graph cannot do")
        if reads_on_host(func, args, kwargs):
            message = f"{func} reads a tensor's values on the host (as .item() does) during capture"
            self.read_on_host(tensors, HostRead(message))
        if torch.Tag.inplace_view in func.tags and func is not _aten.resize_.default:
            return func(*args, **kwargs)
        if private.is_library_operator(func):
            return self._record_library_call(func, args, kwargs)
        if func is _aten.lift_fresh.default:  # each replay starts from the constant, whatever was done to it
            func = _aten.clone.default
        output = self._record(func, args, kwargs, has_effects=private.writes_arguments(func))
        if tensors and self._is_on_host(tensors):
            self._host.update(tensor.untyped_storage() for tensor in tensors_in(output))
        return output

    def read_on_host(self, tensors: list[torch.Tensor], refusal: HostRead) -> None:
        if self._is_on_host(tensors):
            return
        if self._held_back is None:
            raise refusal
        self._held_back.append(refusal)

    def launch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._launches += 1
        return self._record(function, args, kwargs, has_effects=True)

    def finish(self) -> list[TapedCall]:
        """Return the calls. Live buffers keep their address; the rest are freed after their last use."""
        for storage, buffer in list(self.buffers.items()):
            buffer.memory, buffer.lasting = storage, True
        last_use = {buffer: call for call in self.calls for buffer in (*call.reads, *call.makes) if buffer}
        for buffer, call in last_use.items():
            if not buffer.lasting:
                call.releases.append(buffer)
        return self.calls

    def _is_on_host(self, tensors: list[torch.Tensor]) -> bool:
        return all(_storage(tensor) in self._host for tensor in tensors)

    def _record_library_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record a torch.library op as the kernels that it launches, or as one kernel if it has none."""
        reads: list[Buffer] = []
        frozen = self._freeze(args, reads), self._freeze(kwargs, reads)
        start, launches, outer = len(self.calls), self._launches, self._held_back
        refusals: list[HostRead] = []
        self._held_back = refusals
        try:
            with self:
                output = private.call_body(func, args, kwargs)
        finally:
            self._held_back = outer
        if self._launches > launches:
            if refusals:
                raise refusals[0]
            return output
        made_inside = {buffer for call in self.calls[start:] for buffer in call.makes if buffer}
        del self.calls[start:]
        for storage in [storage for storage, buffer in self.buffers.items() if buffer in made_inside]:
            del self.buffers[storage]
        self.calls.append(TapedCall(func, *frozen, reads, [self._new_buffer(x) for x in tensors_in(output)]))
        return output

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any, has_effects: bool) -> Any:
        reads: list[Buffer] = []
        frozen = self._freeze(args, reads), self._freeze(kwargs, reads)
        output = function(*args, **kwargs)
        makes = [self._new_buffer(tensor) for tensor in tensors_in(output)]
        if has_effects or any(makes) or not makes:  # a mere view is no work
            self.calls.append(TapedCall(function, *frozen, reads, makes))
        return output

    def _freeze(self, value: Any, reads: list[Buffer]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._freeze(item, reads) for item in value)
        if type(value) is dict:
            return {key: self._freeze(item, reads) for key, item in value.items()}
        if not isinstance(value, torch.Tensor) or not is_plain(value):
            return value
        storage = _storage(value)
        buffer = self.buffers.setdefault(storage, Buffer(storage, lasting=True))
        reads.append(buffer)
        layout = int(value.storage_offset()), tuple(value.shape), value.stride()
        view = View(buffer, value.dtype, *layout, value.is_conj())
        return view.tensor() if buffer.lasting else view

    def _new_buffer(self, tensor: torch.Tensor) -> Buffer | None:
        if not is_plain(tensor):
            raise CaptureError(
                f"a compiled graph returns a {type(tensor).__name__}, which cannot be recorded"
            )
        storage = _storage(tensor)
        if storage in self.buffers:
            return None
        return self.buffers.setdefault(storage, Buffer(None, lasting=False))


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    if tensor.layout is not torch.strided:
        raise CaptureError(f"a {tensor.layout} tensor has no one buffer to record")
    return tensor.untyped_storage()
