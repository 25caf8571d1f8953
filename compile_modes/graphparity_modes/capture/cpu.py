"""Capture on a CPU: record ATen calls once, and replay them over the same memory with no Python model code.

Like a CUDA graph, a recording knows addresses and not objects. So a host value is frozen, a tensor that is
re-created afterwards is not followed, and a tensor that outlives the capture is overwritten by each replay.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from graphparity_modes import private

_aten = torch.ops.aten


class CaptureError(RuntimeError):
    """The call does something that no graph can hold."""


@dataclass(eq=False)
class _Buffer:
    """One allocation. A temporary has memory only while a replay needs it."""

    memory: torch.UntypedStorage | None
    lasting: bool


@dataclass(frozen=True, eq=False)
class _View:
    buffer: _Buffer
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
class _Call:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    reads: list[_Buffer]
    makes: list[_Buffer | None]  # by output; None for one that aliases something older
    releases: list[_Buffer] = field(default_factory=list)

    def replay(self) -> None:
        output = self.function(*_thaw(self.args), **_thaw(self.kwargs))
        for buffer, tensor in zip(self.makes, _tensors(output), strict=True):
            if buffer is not None and buffer.lasting and buffer.memory is not None:
                buffer.memory.copy_(tensor.untyped_storage())
            elif buffer is not None:
                buffer.memory = tensor.untyped_storage()
        for buffer in self.releases:
            buffer.memory = None


class _Tape(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Buffer] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(map(_is_plain, _tensors((args, kwargs)))):
            return NotImplemented  # let the subclass turn it into calls on plain tensors
        if not private.is_operator(func):
            raise CaptureError(f"{func} branches on the host, which a graph cannot do")
        if _reads_on_host(func, args, kwargs or {}):
            raise CaptureError(f"{func} reads a tensor's values on the host (as .item() does) during capture")
        if torch.Tag.inplace_view in func.tags and func is not _aten.resize_.default:
            return func(*args, **(kwargs or {}))
        return self.record(func, args, kwargs or {}, has_effects=private.writes_arguments(func))

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any, has_effects: bool) -> Any:
        reads: list[_Buffer] = []
        frozen = self._freeze(args, reads), self._freeze(kwargs, reads)
        output = function(*args, **kwargs)
        makes = [self._new_buffer(tensor) for tensor in _tensors(output)]
        if has_effects or any(makes) or not makes:  # a mere view is no work
            self.calls.append(_Call(function, *frozen, reads, makes))
        return output

    def _freeze(self, value: Any, reads: list[_Buffer]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._freeze(item, reads) for item in value)
        if type(value) is dict:
            return {key: self._freeze(item, reads) for key, item in value.items()}
        if not isinstance(value, torch.Tensor) or not _is_plain(value):
            return value
        storage = value.untyped_storage()
        buffer = self.buffers.setdefault(storage, _Buffer(storage, lasting=True))
        reads.append(buffer)
        layout = int(value.storage_offset()), tuple(value.shape), value.stride()
        view = _View(buffer, value.dtype, *layout, value.is_conj())
        return view.tensor() if buffer.lasting else view

    def _new_buffer(self, tensor: torch.Tensor) -> _Buffer | None:
        if not _is_plain(tensor):
            raise CaptureError(
                f"a compiled graph returns a {type(tensor).__name__}, which cannot be recorded"
            )
        storage = tensor.untyped_storage()
        return (
            None
            if storage in self.buffers
            else self.buffers.setdefault(storage, _Buffer(None, lasting=False))
        )

    def finish(self) -> list[_Call]:
        """Whatever is still held keeps its address; the rest is released after its last use."""
        for storage, buffer in list(self.buffers.items()):
            buffer.memory, buffer.lasting = storage, True
        last_use = {buffer: call for call in self.calls for buffer in (*call.reads, *call.makes) if buffer}
        for buffer, call in last_use.items():
            if not buffer.lasting:
                call.releases.append(buffer)
        return self.calls


class CpuRecorder:
    name = "ATen replay"

    def warm_up(self, call: Callable[[], Any]) -> None:
        call()

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        def refuse(*arguments: Any, **options: Any) -> None:
            raise CaptureError(".tolist() reads a tensor's values on the host during capture")

        # Libraries ask torch whether a capture is on, and then avoid reading values on the host.
        with (
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
            mock.patch.object(torch.Tensor, "tolist", refuse),
            _Tape() as tape,
        ):
            output = call()
        calls = tape.finish()
        if not calls:
            raise CaptureError("nothing was captured: the function made no tensor call")

        def replay() -> None:
            for recorded in calls:
                recorded.replay()

        return output, replay


def call_opaque(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call kernels that bypass the dispatcher. A capture keeps this as one call, arguments frozen."""
    tape = next((mode for mode in private.active_dispatch_modes() if isinstance(mode, _Tape)), None)
    if tape is None:
        return function(*args, **kwargs)
    with private.without_dispatch_modes():
        return tape.record(function, args, kwargs, has_effects=True)


def _reads_on_host(func: Any, args: Any, kwargs: Any) -> bool:
    if func in (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default):
        masked = any(index is not None and index.dtype == torch.bool for index in args[1])
        return masked and (func is _aten.index.Tensor or args[2].numel() > 1)
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in private.flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def _thaw(value: Any) -> Any:
    if type(value) is _View:
        return value.tensor()
    if type(value) in (list, tuple):
        return type(value)(map(_thaw, value))
    if type(value) is dict:
        return {key: _thaw(item) for key, item in value.items()}
    return value
