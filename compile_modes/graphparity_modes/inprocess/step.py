"""The one step function. Every in-process mode wraps it or calls it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphparity.base.serving import Serving
from graphparity.errors import Unavailable
from graphparity_modes.inprocess.cache import EXACT_SPAN, SlotCache, StepCache, is_sparse
from graphparity_modes.inprocess.host import first_position
from graphparity_modes.inprocess.inputs import IMAGE_ROWS, embedded
from graphparity_modes.inprocess.lora import SLOT_TABLE, bank_of
from graphparity_modes.inprocess.paging import OwnCache, make_cache
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.models.decoder import call_decoder
from graphparity_modes.models.layers import text_config, unwrapped

NO_POSITION = -1  # marks left padding

StepFunction = Callable[[Tensor, Tensor, Tensor, int, bool], Tensor]


def forward_parameters(model: Any) -> set[str]:
    """The parameter names of `forward`, its classes' included: patches often wrap it in *args, **kwargs."""
    classes = [
        kind
        for kind in type(unwrapped(model) if _passes_on(model) else model).__mro__
        if "forward" in vars(kind)
    ]
    forwards = [model.forward, *(vars(kind)["forward"] for kind in classes)]
    return {name for forward in forwards for name in inspect.signature(forward).parameters}


def _passes_on(model: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())


def cache_keyword(accepted: set[str]) -> str:
    return next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")


def make_step(model: Any, cache: SlotCache, accepted: set[str]) -> StepFunction:
    if isinstance(cache, OwnCache):
        return _own_step(model, cache.decoder.vocabulary, getattr(cache.decoder, "ragged", True))
    cache_name = cache_keyword(accepted)
    view_of, offset = view_class(text_config(model)), first_position(model)
    counts_columns = "position_ids" not in accepted and any(
        hasattr(module, "embed_positions") for module in model.modules()
    )

    if (bank := bank_of(model)) and SLOT_TABLE not in cache.inputs:
        cache.add_inputs(bank.tensors(cache.spare_slot + 1, cache.device))

    def step(tokens: Tensor, positions: Tensor, slots: Tensor, span: int, every_position: bool) -> Tensor:
        """tokens and positions are [B, T], left-padded; slots is [B]; each row sees `span` columns.

        Returns logits: [B, T, vocabulary] for every position, or else [B, 1, vocabulary] for the last.
        """
        view = view_of(cache, positions, slots, span)
        if counts_columns and view.attention_mask is not None:
            raise Unavailable(
                "this model takes no positions, and would count padding as tokens; "
                "check it with --batch-size 1, in a mode that neither compiles nor captures"
            )
        inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": view.attention_mask}
        if "position_ids" in accepted:
            inputs["position_ids"] = positions.clamp(min=0) + offset if offset else positions.clamp(min=0)
        if "logits_to_keep" in accepted:
            inputs["logits_to_keep"] = 0 if every_position else 1
        if cache.read_by_kernel:  # a model hands unknown keywords on to its attention function
            inputs["paged_step"] = view
        if IMAGE_ROWS in cache.inputs:
            inputs |= embedded(model, cache.inputs, tokens, positions, slots)
        if bank is not None:
            bank.now = cache.inputs, cache.inputs[SLOT_TABLE][slots]
        logits: Tensor = model(**inputs, **{cache_name: view}, use_cache=True).logits
        if bank is not None:
            bank.now = None
        view.save()
        return logits if every_position else logits[:, -1:]

    return step


def _own_step(model: Any, vocabulary: int, ragged: bool) -> StepFunction:
    def step(tokens: Tensor, positions: Tensor, slots: Tensor, span: int, every_position: bool) -> Tensor:
        if not ragged:  # so the rows that pad a bucket stand where the real ones do
            positions = positions[:1].repeat(positions.shape[0], 1)
        logits = call_decoder(model, vocabulary, tokens, positions, slots)
        return logits if every_position else logits[:, -1:]

    return step


def step_inputs(feeds: Sequence[Feed], device: torch.device, width: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, positions and slots, left-padded to `width` or else to the longest row."""
    width = width or max(len(feed.tokens) for feed in feeds)
    tokens = [[0] * (width - len(feed.tokens)) + list(feed.tokens) for feed in feeds]
    positions = [
        [NO_POSITION] * (width - len(feed.tokens)) + list(range(feed.start, feed.start + len(feed.tokens)))
        for feed in feeds
    ]
    tensor = partial(torch.tensor, device=device)
    return tensor(tokens), tensor(positions), tensor([feed.slot for feed in feeds])


def prepare_step(
    model: Any, capacities: Sequence[int], device: torch.device, serving: Serving | None = None
) -> tuple[StepFunction, SlotCache]:
    """A step function whose cache is allocated, by one pass over the spare slot."""
    cache = make_cache(model, capacities, device, serving)
    step = make_step(model, cache, forward_parameters(model))
    with torch.compiler.set_stance("force_eager"):  # a patch may have compiled part of the model
        step(*step_inputs([Feed([0], 0, cache.spare_slot)], device), EXACT_SPAN, False)
    return step, cache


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
