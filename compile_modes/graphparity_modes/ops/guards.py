"""Puts guard memory around each buffer of one call, and poison where the call has no right to read."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from graphparity.base.words import plural
from graphparity_modes.graph.tape import reads_on_host
from graphparity_modes.machine import private
from graphparity_modes.machine.storage import INTEGERS, elements_of, is_strided, tensors_in, view_like
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.ties import CHOOSERS, is_unsorted

# On each side: as large as the buffer within these bounds, and a multiple of every device's alignment.
_SMALLEST_GUARD, _LARGEST_GUARD, _ALIGNMENT = 2**15, 2**20, 512
_MOST_BUFFERS = 512  # a loop that allocates at each turn must not fill the memory with guards
_SALTS = 60
_aten = torch.ops.aten
_UNINITIALISED = {
    *(_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.empty_permuted),
    *(_aten.new_empty, _aten.new_empty_strided),
}
# The other ways in which a launcher makes a buffer for its kernel.
_INITIALISED = {
    *(_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.ones, _aten.ones_like, _aten.new_ones),
    *(_aten.full, _aten.full_like, _aten.new_full, _aten.clone),
}


class Poison(Enum):
    """Fill values for unowned memory. Two are needed: a maximum drops NaN, and multiplying by 0 the other."""

    NAN = "NaN in a float, and a small negative integer"
    HUGE = "a huge float, and a large integer"

    def fill(self, memory: torch.Tensor, dtype: torch.dtype, salt: int = 0) -> None:
        """Fill with poison. `salt` varies it by buffer, so that copying one guard onto another is seen."""
        width = min(dtype.itemsize // (2 if dtype.is_complex else 1), 8)
        if dtype is torch.bool:
            value = int(self is Poison.NAN)
        elif self is Poison.NAN:
            value = -1 - salt
        else:  # an integer may be used as an index, so it stays modest
            value = int.from_bytes(b"\x7b" * (width if dtype.is_floating_point else min(width, 2))) - salt
        memory.view(INTEGERS[width]).fill_(value)


@dataclass(frozen=True)
class Surroundings:
    around: Poison = Poison.NAN  # in the guards
    fresh: Poison = Poison.NAN  # in what torch.empty returns
    in_gaps: bool = False  # also between the elements of a view


FIRST = Surroundings()
SECOND = Surroundings(Poison.HUGE, Poison.HUGE, in_gaps=True)


@dataclass(eq=False)
class _Buffer:
    storage: torch.UntypedStorage  # what the call sees; it begins and ends where the original did
    dtype: torch.dtype
    before: torch.Tensor
    after: torch.Tensor
    salt: int
    gaps: torch.Tensor | None = None
    in_gaps: torch.Tensor | None = None


class Arena:
    def __init__(self, surroundings: Surroundings, guarded: bool = True) -> None:
        self.surroundings, self._guarded = surroundings, guarded
        self._buffers: list[_Buffer] = []

    def copy(
        self,
        source: torch.UntypedStorage,
        dtype: torch.dtype,
        device: torch.device,
        gaps: torch.Tensor | None = None,
        pinned: bool = False,
    ) -> torch.UntypedStorage:
        size, content = source.nbytes(), elements_of(source)
        if not self._guarded or not size or len(self._buffers) >= _MOST_BUFFERS:
            memory = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
            return memory.copy_(content).untyped_storage()
        guard = _aligned(min(max(size, _SMALLEST_GUARD), _LARGEST_GUARD))
        whole = torch.empty(2 * guard + _aligned(size), dtype=torch.uint8, device=device, pin_memory=pinned)
        salt, end = len(self._buffers) % _SALTS, guard + size
        self.surroundings.around.fill(whole, dtype, salt)
        body = whole[guard:end]
        buffer = _Buffer(whole.untyped_storage()[guard:end], dtype, whole[:guard], whole[end:], salt)
        if gaps is not None:
            buffer.gaps = gaps.to(device)
            if self.surroundings.in_gaps:
                content = torch.where(buffer.gaps, body, content.to(device))
        body.copy_(content)
        buffer.in_gaps = None if buffer.gaps is None else body[buffer.gaps]
        self._buffers.append(buffer)
        return buffer.storage

    def trespasses(self) -> Iterator[tuple[torch.UntypedStorage, str]]:
        """Each buffer that was written outside of, and where."""
        for buffer in self._buffers:
            size, width = buffer.storage.nbytes(), buffer.dtype.itemsize
            clean = buffer.before.new_empty(len(buffer.before) + size + len(buffer.after))
            self.surroundings.around.fill(clean, buffer.dtype, buffer.salt)
            if (hit := _changed(buffer.after, clean[-len(buffer.after) :], width)) is not None:
                yield (
                    buffer.storage,
                    f"{plural(len(hit), 'element')} past its end, the nearest at +{int(hit[0]) + 1}",
                )
            if (hit := _changed(buffer.before, clean[: len(buffer.before)], width)) is not None:
                nearest = len(buffer.before) // width - int(hit[-1])
                yield (
                    buffer.storage,
                    f"{plural(len(hit), 'element')} before its start, the nearest at -{nearest}",
                )
            if buffer.gaps is not None and buffer.in_gaps is not None:
                hit = _changed(elements_of(buffer.storage)[buffer.gaps], buffer.in_gaps, width)
                if hit is not None:
                    yield (
                        buffer.storage,
                        f"{plural(len(hit), 'element')} of its storage that the view leaves out",
                    )


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _changed(now: torch.Tensor, then: torch.Tensor, width: int) -> torch.Tensor | None:
    return None if torch.equal(now, then) else ((now != then).nonzero()[:, 0] // width).unique()


class Watch(private.DispatchMode):
    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self._arena = arena
        self.library_calls: dict[Any, Arguments] = {}  # each torch.library op, with its first arguments
        self.dtypes: set[torch.dtype] = set()
        self.reads_on_host = False
        self.restrides = False  # it may rightly reach outside a view
        self.draws = False  # from any generator
        self.has_unsorted = False  # it asked for a top-k in any order
        self.choices: list[torch.Tensor] = []  # the indices that each top-k, sort or argmax gave

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not private.is_operator(func) or not all(map(is_strided, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        if private.is_library_operator(func):
            if func not in self.library_calls:
                self.library_calls[func] = Arguments(tuple(args), kwargs).copy()
            with self:
                return private.call_body(func, args, kwargs)
        self.reads_on_host |= reads_on_host(func, args, kwargs)
        self.restrides |= "as_strided" in func.name()
        output = func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default:  # as .tolist() and .cpu() do
            self.reads_on_host |= output.is_cpu and not args[0].is_cpu
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        self.has_unsorted |= is_unsorted(func, args, kwargs)
        if func in CHOOSERS and len(self.choices) < _MOST_BUFFERS:
            self.choices.append(tensors_in(output)[-1])
        self.dtypes.update(tensor.dtype for tensor in tensors_in(output))
        allocates = func.overloadpacket in _UNINITIALISED or func.overloadpacket in _INITIALISED
        if not allocates or private.writes_arguments(func) or not is_strided(output) or output.is_meta:
            return output
        if not (storage := output.untyped_storage()).nbytes():
            return output
        if func.overloadpacket in _UNINITIALISED:
            self._arena.surroundings.fresh.fill(elements_of(storage), output.dtype)
        pinned = bool(kwargs.get("pin_memory"))
        return view_like(output, self._arena.copy(storage, output.dtype, output.device, pinned=pinned))
