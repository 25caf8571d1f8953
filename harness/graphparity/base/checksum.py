"""A checksum over the stored numbers that set limits. Damage to any other number shows as a difference."""

import hashlib
import json
from typing import Any

KEY = "limits_checksum"
DATA_KEY = "data_checksum"
ALTERED = "the numbers that set its limits do not fit its checksum"

# By name, wherever they stand: in a model's golden file, an op's, or a trace.
_WHOLE = (
    "rule",
    "noise",
    "effects",
    "routes",
    "jump",
    "logit_scale",
    "coarsest",
    "format",
    "exact",
    "reach",
    "unwritten",
)
_PRESENT = ("vocab_mean", "vocab_nonfinite")  # without one, a clause of the rule is left out
_HOLDERS = ("steps", "requests", "anchor")


def checksum_of(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(_covered(fields), sort_keys=True).encode()).hexdigest()[:16]


def data_checksum_of(fields: dict[str, Any]) -> str:
    """Of an op's values. Their distance from the exact ones sets limits too, and `KEY` leaves them out."""
    data = {name: _spelt(value.get("data", [])) for name, value in fields["values"].items()}
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def is_altered(fields: dict[str, Any]) -> bool:
    """Whether the stored checksum is wrong. A file may have none: other engines write traces too."""
    return KEY in fields and fields[KEY] != checksum_of(fields)


def _covered(data: Any) -> Any:
    if isinstance(data, list):
        return [_covered(item) for item in data]
    if not isinstance(data, dict):
        return None
    covered = {key: _spelt(data[key]) for key in _WHOLE if key in data}
    covered |= {key: True for key in _PRESENT if data.get(key) is not None}
    covered |= {key: _covered(data[key]) for key in _HOLDERS if key in data}
    if isinstance(tensors := data.get("values"), dict):
        covered["values"] = {name: _covered(tensor) for name, tensor in tensors.items()}
    return covered


def _spelt(value: Any) -> Any:
    """`value` with whole floats as ints, because a JSON formatter may rewrite 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _spelt(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelt(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
