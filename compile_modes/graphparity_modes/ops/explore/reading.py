"""What a side does with its tensors as it runs."""

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphparity_modes.machine.storage import is_strided, tensors_in
from graphparity_modes.watch.lines import is_library

_LOOKS_AT_FORM = {"__get__", "__len__", "size", "dim", "stride", "numel", "is_contiguous"}
_WRITES_BY_INDEX = ("scatter", "index_put", "index_copy", "__setitem__")


class Uses(TorchFunctionMode):
    """Which storages a call looks into, the sizes of what it makes, and whether it writes by index."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[torch.UntypedStorage] = set()
        self.strided: set[torch.UntypedStorage] = set()  # whose strides the user's code read
        self.sizes: set[int] = set()
        self.largest, self.writes_by_index = 0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, output = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        made = [x for x in tensors_in(output) if is_strided(x)]
        if made or name not in _LOOKS_AT_FORM:
            self.storages |= {x.untyped_storage() for x in tensors_in((args, kwargs)) if is_strided(x)}
        if name == "stride" and is_strided(args[0]) and not is_library(sys._getframe(1)):
            self.strided.add(args[0].untyped_storage())
        self.sizes.update(size for x in made for size in x.shape)
        self.largest = max([self.largest, *(x.numel() for x in made)])
        if "attention" in name and len(args) > 1 and made:  # it computes every score, and keeps none
            self.largest = max(self.largest, args[0][..., 0].numel() * args[1].shape[-2])
        self.writes_by_index |= any(word in name for word in _WRITES_BY_INDEX)
        return output
