"""Follows one call: guards and poisons what it allocates, and notes what it does."""

from typing import Any

import torch

from graphparity_modes import private
from graphparity_modes.capture.calls import tensors_in
from graphparity_modes.capture.host_reads import reads_on_host
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.guards import Arena
from graphparity_modes.ops.storage import elements_of, is_strided, view_like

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


class Watch(private.DispatchMode):
    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self._arena = arena
        self.library_calls: dict[Any, Arguments] = {}  # each torch.library op, with its first arguments
        self.dtypes: set[torch.dtype] = set()
        self.reads_on_host = False
        self.restrides = False  # it may rightly reach outside a view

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
