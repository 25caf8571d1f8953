"""The KV cache. It lives across batches, its slots are reused, and all its state is tensors.

A slot holds one request's keys and values by position. For each step the model is shown what `generate`
would show it: a left-padded batch whose newest token is in the last column. So transformers builds every
mask itself (sliding, chunked, ALiBi), and rolling back is only a lower position in the next step.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from graphparity.errors import Unavailable
from graphparity_modes.machine import private

# A step with this span is shown what `generate` shows: no spare column, and no mask if no row is padded.
# It reads the positions on the host, so only a step that is neither traced nor captured can have it.
EXACT_SPAN = 0

# The attention implementation whose kernel writes and reads the cache itself.
PAGED_ATTENTION = "graphparity_paged"

_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "moe", "mlp")
_RECURRENT = ("conv", "linear_attention", "mamba", "hybrid", "hybrid_sliding")
# These also keep one entry for each group of tokens, and the last group's tokens until it is full.
_GROUPED = ("compressed_sparse_attention", "heavily_compressed_attention")
_SPARSE = ("indexed_attention", *_GROUPED) if hasattr(cache_utils.Cache, "update_compressed_states") else ()


# These would run, and compute something else than they do with their own cache.
_UNCACHEABLE = {
    "cpmant": "puts tokens of its own before every call",
    "dory": "adds cache layers of its own for each loop",
    "gpt_neox_japanese": "needs its cached keys in one contiguous tensor",
    "openai-gpt": "takes no cache",
    "prophetnet": "takes no positions, and counts them from its own kind of cache",
    "recurrent_gemma": "keeps its recurrent state inside its modules",
    "rwkv": "takes a state of its own in place of a cache",
    "xlnet": "takes memories of its own in place of a cache",
    "xlstm": "takes a state of its own in place of a cache",
}


def layer_kinds(config: Any) -> list[str]:
    config = config.get_text_config(decoder=True)
    count = getattr(config, "decoder_layers", None) or config.num_hidden_layers  # BART's are its encoder's
    kinds = list(getattr(config, "layer_types", None) or ["full_attention"] * count)
    for kind in kinds:
        if kind not in _ATTENTION + _RECURRENT + _SPARSE:
            raise Unavailable(
                f"{config.model_type} keeps state that the KV cache cannot hold ({kind} layers)"
            )
    return kinds


def is_recurrent(config: Any) -> bool:
    return any(kind in _RECURRENT + _GROUPED for kind in layer_kinds(config))


def is_sparse(config: Any) -> bool:
    """Whether some layers attend to keys that they choose or compress."""
    return any(kind in _SPARSE for kind in layer_kinds(config))


class SlotCache:
    """Each slot owns one stretch of cells."""

    # Whether a step of several tokens may go on from a recurrent state. Its rows then have no padding.
    continues_state = False

    def __init__(self, config: Any, capacities: Sequence[int], device: torch.device) -> None:
        """One slot for each capacity, and a spare one for padding to write to."""
        if habit := _UNCACHEABLE.get(config.model_type):
            raise Unavailable(f"{config.model_type} {habit}; wrap it as a decoder of your own")
        self.kinds = layer_kinds(config)
        self.states_per_layer = getattr(config, "number_of_conv_states", 1)
        self.has_attention = not set(self.kinds) <= {"conv", "linear_attention", "mamba"}
        self.read_by_kernel = config._attn_implementation == PAGED_ATTENTION
        self.device, self.spare_slot = device, len(capacities)
        self.spare_cell = self._place(capacities)
        self.blank_cell = self.spare_cell + 1  # never written, so what is masked is zero and not stale
        self.keys: list[Any] = [None] * len(self.kinds)  # by layer: [cells, heads, head size]
        self.values: list[Any] = [None] * len(self.kinds)
        self.states: list[dict[str, Tensor]] = [{} for _ in self.kinds]  # by layer: [slots + 1, ...]
        self.compressed: list[dict[str, Tensor]] = [{} for _ in self.kinds]  # by layer: [cells, size]
        self.inputs: dict[str, Tensor] = {}  # the slots' adapters and images; zeros mean none

    def add_inputs(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.inputs[name] = self.allocate(tensor.to(self.device), len(tensor))

    def _place(self, capacities: Sequence[int]) -> int:
        """Give each slot its cells, and return how many there are. The spare slot gets the next one."""
        self.starts = torch.tensor([0, *accumulate(capacities)], device=self.device)  # [slots + 1]
        private.keep_address(self.starts)
        return sum(capacities)

    def locate(self, slots: Tensor, positions: Tensor) -> Tensor:
        """The cells [B, N] of these slots [B] at these positions [B, N]."""
        return self.starts[slots][:, None] + positions

    def cells_of(self, slot: int, positions: range) -> Tensor:
        wanted = torch.tensor([list(positions)], dtype=torch.long, device=self.device)
        return self.locate(torch.tensor([slot], device=self.device), wanted)[0]

    def allocate(self, like: Tensor, rows: int) -> Tensor:
        """Allocate a store shaped after a first-pass tensor: no config gives shapes for every model."""
        with torch.inference_mode(False):  # a patch may have turned it on
            storage = torch.zeros((rows, *like.shape[1:]), dtype=like.dtype, device=like.device)
        private.keep_address(storage)
        return storage

    @property
    def places(self) -> list[tuple[Any, Any]]:
        """A container and a key for each tensor that changes from step to step."""
        kept = [(each, at) for each in (self.keys, self.values) for at, s in enumerate(each) if s is not None]
        named = (*self.states, *self.compressed, self.inputs)
        return [*kept, *((states, name) for states in named for name in states)]

    @property
    def tensors(self) -> list[Tensor]:
        return [container[key] for container, key in self.places]

    def state_of(self, slot: int) -> list[Tensor]:
        """A copy of a slot's recurrent state."""
        return [store[slot].clone() for states in self.states for store in states.values()]

    def restore_state(self, slot: int, state: Sequence[Tensor]) -> None:
        for store, kept in zip((s for states in self.states for s in states.values()), state, strict=True):
            store[slot] = kept

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()
        # A server's free blocks hold anything, so a kernel that reads past a row's end must not get away.
        for store in (*self.keys, *self.values) if self.read_by_kernel else ():
            if store is not None:
                store[: self.spare_cell] = torch.nan

    def cells(self, positions: Tensor, slots: Tensor, span: int) -> tuple[Tensor, Tensor, Tensor]:
        """Where this step writes [B, T], where it reads [B, span], and which of those reads are real."""
        writes = torch.where(positions >= 0, self.locate(slots, positions), self.spare_cell)
        history = positions[:, -1:] + torch.arange(1 - span, 1, device=positions.device)
        reads = torch.where(history >= 0, self.locate(slots, history), self.blank_cell)
        return writes, reads, history >= 0


class AttentionLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    is_compileable = True  # so transformers never leaves out a mask
    is_sliding = False  # a window is only a mask

    def __init__(self, cache: SlotCache, index: int, writes: Tensor, reads: Tensor) -> None:
        self.cache, self.index, self.writes, self.reads = cache, index, writes, reads
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._exchange(self.cache.keys, keys), self._exchange(self.cache.values, values)

    def _exchange(self, stores: list[Any], new: Tensor) -> Tensor:
        new = new.transpose(1, 2)  # [B, T, heads, head size]
        if stores[self.index] is None:
            stores[self.index] = self.cache.allocate(new[0], self.cache.blank_cell + 1)
        if self.cache.read_by_kernel:
            return new.transpose(1, 2)
        store: Tensor = stores[self.index]
        store[self.writes] = new
        return (
            store.index_select(0, self.reads.flatten())
            .view(*self.reads.shape, *store.shape[1:])
            .transpose(1, 2)
        )

    def get_seq_length(self) -> int:
        return self.reads.shape[1] - self.writes.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.reads.shape[1], 0

    def get_max_length(self) -> int:
        return self.reads.shape[1]

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: SlotCache owns the storage."""


class _RecurrentLayer(AttentionLayer, cache_utils.LinearAttentionLayer):  # type: ignore[misc]
    """transformers' own state layer, filled from the slots before a step and written back after it."""

    lazy_initialization = cache_utils.LinearAttentionLayer.lazy_initialization

    def __init__(self, cache: SlotCache, index: int, writes: Tensor, reads: Tensor) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=cache.states_per_layer)
        AttentionLayer.__init__(self, cache, index, writes, reads)

    def load(self, slots: Tensor, begun: Tensor) -> None:
        for name, store in self.cache.states[self.index].items():
            kind, number = name[:-1], int(name[-1])
            state = torch.where(begun.view(-1, *[1] * (store.ndim - 1)), store[slots], 0)
            getattr(self, f"{kind}_states")[number] = state
            getattr(self, f"is_{kind}_states_initialized")[number] = True
            self.has_previous_state[number] = True
            if kind == "conv":
                self.conv_kernel_size[number] = state.shape[-1]

    def save(self, slots: Tensor) -> None:
        stores = self.cache.states[self.index]
        for kind in ("conv", "recurrent"):
            for number, state in getattr(self, f"{kind}_states").items():
                if state is not None:
                    if f"{kind}{number}" not in stores:
                        stores[f"{kind}{number}"] = self.cache.allocate(state, self.cache.spare_slot + 1)
                    stores[f"{kind}{number}"][slots] = state


class StepCache(cache_utils.Cache):  # type: ignore[misc]
    """The slots of one step's rows, behind transformers' cache interface."""

    def __init__(self, cache: SlotCache, positions: Tensor, slots: Tensor, span: int) -> None:
        exact = span == EXACT_SPAN
        if exact:
            span = max(int(positions.max()) + 1, positions.shape[1])
        writes, reads, real = cache.cells(positions, slots, span)
        if not cache.has_attention:  # such a model wants a mask for its new tokens alone
            real = positions >= 0
        self.attention_mask = None if exact and real.all() else real.long()
        classes = [_RecurrentLayer if kind in _RECURRENT else AttentionLayer for kind in cache.kinds]
        layers = [layer(cache, index, writes, reads) for index, layer in enumerate(classes)]
        cache_utils.Cache.__init__(self, layers=layers)
        for layer in self.layers if exact else ():
            layer.is_compileable = False
        self.cache = cache
        self.positions = positions
        self.slots = slots
        self.writes = writes
        self.exact = exact
        self._recurrent = [layer for layer in self.layers if isinstance(layer, _RecurrentLayer)]
        for layer in self._recurrent if self._continues() else ():
            layer.load(slots, begun=positions[:, 0] > 0)

    def _continues(self) -> bool:
        if self.positions.shape[1] == 1:
            return True
        # State cannot roll back, so a wider step is a prefill: whole, or under a scheduler perhaps a chunk.
        return self.cache.continues_state and (not self.exact or bool((self.positions[:, 0] > 0).any()))

    def save(self) -> None:
        for layer in self._recurrent:
            layer.save(self.slots)
