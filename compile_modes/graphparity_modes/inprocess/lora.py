"""Batched LoRA, as a server does it: adapters are stacked in slots, and each row names a slot or none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphparity.errors import UsageError
from graphparity.workloads.inputs import ADAPTERS_AT_ONCE
from graphparity_modes.models.adapters import rank_of, read_adapter
from graphparity_modes.models.layers import input_embeddings, unwrapped

_ATTRIBUTE = "graphparity_adapters"
SLOT_TABLE, _RANKS = "adapter slots", "adapter ranks"  # by the cache's slot; 0 is none, and 1 the first


@dataclass(frozen=True)
class LoraStep:
    """One linear layer's adapters, and which of them each token takes."""

    lora_a: Tensor  # [slots, largest rank, inputs]; zeros follow a smaller rank
    lora_b: Tensor  # [slots, outputs, largest rank], with the adapter's scale in it
    ranks: Tensor  # [slots] int32
    indices: Tensor  # [tokens] int32: a slot, or -1 for none


# From the layer's input [tokens, inputs], what is added to its output [tokens, outputs].
LoraKernel = Callable[[Tensor, LoraStep], Tensor]


def use_lora_kernel(model: Any, kernel: LoraKernel) -> None:
    """Make `kernel` compute every adapted layer's update."""
    if (bank := bank_of(model)) is None:
        raise UsageError("no request names an adapter, so a LoRA kernel would never run; add --adapters 3")
    bank.kernel = kernel


def bank_of(model: Any) -> "AdapterBank | None":
    bank: AdapterBank | None = vars(unwrapped(model)).get(_ATTRIBUTE)
    return bank


def slot_by_slot(x: Tensor, step: LoraStep) -> Tensor:
    update = x.new_zeros(x.shape[0], step.lora_b.shape[1])
    for slot in range(step.lora_a.shape[0]):
        own = x @ step.lora_a[slot].T @ step.lora_b[slot].T
        update = torch.where((step.indices == slot)[:, None], own, update)
    return update


class AdapterBank:
    """Hooks the adapted layers. Its tensors live in a cache's `inputs`, so a captured step follows them."""

    def __init__(self, model: Any, names: Sequence[str], slots: int) -> None:
        self.kernel: LoraKernel = slot_by_slot
        self.slots = max(slots, min(len(names), ADAPTERS_AT_ONCE))
        self._adapters = {name: read_adapter(name, model) for name in names}
        self._rank = max(map(rank_of, self._adapters.values()))
        self._sizes = {
            p: (a.shape[1], len(b)) for each in self._adapters.values() for p, (a, b) in each.items()
        }
        self._dtype = next(input_embeddings(model).parameters()).dtype
        # The running step's tensors, and its rows' slots.
        self.now: tuple[dict[str, Tensor], Tensor] | None = None
        for path in self._sizes:
            unwrapped(model).get_submodule(path).register_forward_hook(partial(self._add, path))
        vars(unwrapped(model))[_ATTRIBUTE] = self

    def tensors(self, cache_slots: int, device: torch.device) -> dict[str, Tensor]:
        counts = partial(torch.zeros, dtype=torch.int32, device=device)
        weights = partial(torch.zeros, dtype=self._dtype, device=device)
        made = {SLOT_TABLE: counts(cache_slots), _RANKS: counts(self.slots)}
        for path, (inputs, outputs) in self._sizes.items():
            made[f"{path}.A"] = weights(self.slots, self._rank, inputs)
            made[f"{path}.B"] = weights(self.slots, outputs, self._rank)
        return made

    def load(self, name: str, slot: int, tensors: dict[str, Tensor]) -> None:
        tensors[_RANKS][slot] = rank_of(adapter := self._adapters[name])
        for path in self._sizes:
            a, b = (tensors[f"{path}.{half}"][slot].zero_() for half in "AB")
            if path in adapter:
                rank = len(adapter[path][0])
                a[:rank], b[:, :rank] = adapter[path]

    def _add(self, path: str, layer: Any, arguments: Any, output: Tensor) -> Tensor:
        if self.now is None:  # the layer is run alone
            return output
        (tensors, rows), x = self.now, arguments[0].flatten(0, -2)
        indices = (rows[:, None] - 1).expand(-1, x.shape[0] // rows.shape[0]).flatten().contiguous()
        step = LoraStep(tensors[f"{path}.A"], tensors[f"{path}.B"], tensors[_RANKS], indices)
        return output + self.kernel(x, step).view(output.shape)
