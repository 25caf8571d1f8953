"""Bounds-checks each raw address before Triton's interpreter uses it, so a wild one harms nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder

from graphparity_modes.triton_kernels.log import OutOfBounds, kernel_tensors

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
