"""The positions at which a model's config makes it behave differently."""

from collections.abc import Iterable
from typing import Any

from graphparity_modes.inprocess.cache import layer_kinds

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Llama 4 scales its queries, sparse attention begins to drop keys, and a scan starts its second chunk.
_LANDMARKS = ("floor_scale", "index_topk", "indexer_budget", "chunk_size", "mamba_chunk_size")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def first_position(model: Any) -> int:
    """RoBERTa and its kin number their positions from just after the id of padding."""
    counting = (m for m in model.modules() if hasattr(m, "create_position_ids_from_input_ids"))
    return next((m.padding_idx + 1 for m in counting if hasattr(m, "position_embeddings")), 0)


def windows(config: Any) -> tuple[int, ...]:
    if getattr(config, "layer_types", None) and set(layer_kinds(config)) == {"full_attention"}:
        return ()
    return _positions(getattr(config, name, None) for name in _WINDOWS)


def landmarks(config: Any) -> tuple[int, ...]:
    originals = [_original_length(config, rope) for rope in _rope_settings(config)]
    rates = getattr(config, "compress_rates", None) or {}  # and there the budget counts groups of tokens
    grouped = (
        [*rates.values(), rates.get("compressed_sparse_attention", 0) * getattr(config, "index_topk", 0)]
        if rates
        else []
    )
    return _positions([*originals, *grouped, *(getattr(config, name, None) for name in _LANDMARKS)])


def table_switch(config: Any) -> int | None:
    """Where transformers' long-RoPE changes its table, which it does for all the rows of a call."""
    switching = (rope for rope in _rope_settings(config) if rope.get("rope_type") == "longrope")
    return min(_positions(_original_length(config, rope) for rope in switching), default=None)


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """The rotary settings: one table, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in settings.values() if isinstance(each, dict)] or [settings]


def _original_length(config: Any, rope: dict[str, Any]) -> Any:
    return rope.get(_ORIGINAL_LENGTH) or getattr(config, _ORIGINAL_LENGTH, None)


def _positions(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(sorted({value for value in values if type(value) is int and value > 0}))
