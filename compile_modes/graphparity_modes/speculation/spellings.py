"""A serving engine's `speculative_config`, as the part that means the same. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from graphparity.errors import UsageError, unknown
from graphparity.mode import Part
from graphparity.schema import from_data
from graphparity_modes.parts.draft import Draft
from graphparity_modes.parts.ngram import Ngram

_NGRAM_NAMES = ("ngram", "[ngram]")
_NGRAM_KEYS = {
    "num_speculative_tokens": "k",
    "prompt_lookup_max": "lookup",
    "prompt_lookup_min": "lookup_min",
}
_DRAFT_KEYS = {"model": "model", "num_speculative_tokens": "k", "draft_tensor_parallel_size": "tp"}


def speculative_part(config: Any) -> Part:
    if not isinstance(config, Mapping):
        raise UsageError('speculative_config must be a dict, such as {"method": "ngram"}')
    given = {key: value for key, value in config.items() if value is not None}
    known = ["method", *(_NGRAM_KEYS | _DRAFT_KEYS)]
    for key in given:
        if key not in known:
            raise unknown("speculative_config key", key, known)
    method = given.pop("method", "ngram" if given.get("model") in _NGRAM_NAMES else "draft_model")
    if method == "draft_model":
        if "model" not in given:
            raise UsageError('speculative_config needs a draft "model", or "method": "ngram"; add one')
        return _build(Draft, given, _DRAFT_KEYS)
    if method not in _NGRAM_NAMES:
        raise UsageError(
            f"only a serving engine has the speculative method {method!r}; use ngram or draft_model"
        )
    if given.get("model") in _NGRAM_NAMES:
        del given["model"]
    given.pop("draft_tensor_parallel_size", None)  # servers take it too, though a lookup has no weights
    if "prompt_lookup_min" in given:
        given.setdefault("prompt_lookup_max", given["prompt_lookup_min"])
    return _build(Ngram, given, _NGRAM_KEYS)


def _build(kind: type[Part], given: dict[str, Any], names: dict[str, str]) -> Part:
    for key in given:
        if key not in names:
            raise UsageError(
                f"{key} means nothing to {kind.name} speculation, and is never ignored; remove it"
            )
        if key != "model" and type(given[key]) is not int:
            raise UsageError(f"{key} must be a whole number, not {given[key]!r}")
    return from_data(kind, {names[key]: value for key, value in given.items()}, "speculative_config")
