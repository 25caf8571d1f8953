"""What a step shows to the architectures that ask more of a cache than keys, values and recurrent state."""

from typing import Any

import torch
from torch import Tensor

from graphparity_modes.inprocess.cache import StepCache, is_sparse


def view_class(config: Any) -> type[StepCache]:
    if config.model_type == "minimax":
        return _for_minimax()
    return _SparseCache if is_sparse(config) else StepCache


class _SparseCache(StepCache):
    """A group's entry lies in the cell of its last token, so it is paged and shared as the keys are."""

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        store = self.cache.states[layer_idx].get(name)
        if store is None or not self._continues():
            return None
        return torch.where(self.positions[:, :1, None] > 0, store[self.slots], 0)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """`attention_mask` counts each row's tokens so far. Returns every whole group, from the first."""
        cache, last = self.cache, self.positions[:, -1:]
        tails, stores = cache.states[layer_idx], cache.compressed[layer_idx]
        if tail is not None:
            if name not in tails:
                tails[name] = cache.allocate(tail, cache.spare_slot + 1)
            tails[name][self.slots] = tail
        if name not in stores:
            stores[name] = cache.allocate(states[0], cache.blank_cell + 1)

        def ends(first: Tensor | int, count: int) -> Tensor:
            return (first + torch.arange(1, count + 1, device=last.device)) * group_size - 1

        new = ends(attention_mask[:, -query_length - 1, None] // group_size, states.shape[1])
        # A verifying step's padding stands in the columns of earlier tokens.
        is_own = (new <= last) & (new > last - (self.positions >= 0).sum(1, keepdim=True))
        stores[name][torch.where(is_own, cache.locate(self.slots, new), cache.spare_cell)] = states
        every = ends(0, (attention_mask.shape[1] + group_size - 2) // group_size).expand(last.shape[0], -1)
        return stores[name][torch.where(every <= last, cache.locate(self.slots, every), cache.blank_cell)]


def _for_minimax() -> type[StepCache]:
    from transformers.models.minimax.modeling_minimax import MiniMaxCache

    class View(StepCache, MiniMaxCache):  # type: ignore[misc]
        linear_cache = ()

        def get_linear_cache(self, layer_idx: int) -> Any:
            return self.layers[layer_idx].recurrent_states[0]

        def set_linear_cache(self, layer_idx: int, state: Tensor) -> None:
            self.layers[layer_idx].recurrent_states[0] = state

    return View
